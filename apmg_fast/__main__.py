"""`python -m apmg_fast`, which is also what `torchrun -m apmg_fast` runs."""

import sys

from apmg_fast.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
