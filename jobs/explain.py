"""`ray job submit -- python jobs/explain.py ARGS` equals `tmlc explain ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["explain", *sys.argv[1:]]))
