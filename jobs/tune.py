"""`ray job submit -- python jobs/tune.py ARGS` equals `tmlc tune ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
