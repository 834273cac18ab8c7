"""`python -m hlopass.cli` is `hlopass-opt`."""

import sys

from hlopass.cli import main

sys.exit(main())
