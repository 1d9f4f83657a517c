"""`ray job submit -- python jobs/audit.py ARGS` equals `tmlc audit ARGS`."""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["audit", *sys.argv[1:]]))
