import sys

from tmlc_dist.cli import main

sys.exit(main())
