"""Golden-file tests and a numeric check, for hlopass's passes and for yours.

pytest loads this in every project where hlopass is installed, so it imports the rest only when used.
"""

from hlopass.testing.golden import check_golden
from hlopass.testing.numeric import check_passes

__all__ = ["check_golden", "check_passes"]
