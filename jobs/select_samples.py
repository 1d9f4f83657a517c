"""`ray job submit -- python jobs/select_samples.py ARGS` equals `tmlc select ARGS`.

Named select.py, it would shadow the standard library's `select` for every script in this directory.
"""

import sys

from tmlc_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["select", *sys.argv[1:]]))
