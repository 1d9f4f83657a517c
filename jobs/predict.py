"""`ray job submit -- python jobs/predict.py ARGS` equals `tmlc predict ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
