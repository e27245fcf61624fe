"""`python -m mxarray`."""

import sys

from mxarray.cli import main

if __name__ == "__main__":
    sys.exit(main())
