"""`ray job submit -- python jobs/reproduce.py ARGS` equals `tmlc reproduce ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["reproduce", *sys.argv[1:]]))
