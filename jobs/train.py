"""`ray job submit -- python jobs/train.py ARGS` equals `tmlc train ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
