"""The overflow check of loss scaling."""

from hlopass.rules.overflow import OVERFLOW_PROBE, OverflowProbe
from hlopass.rules.registry import RULE
from tests.properties.sketch import FLOATS, generator


@generator(OverflowProbe)
def overflow_probe(b):
    op = b.binary("multiply", b.array(FLOATS), 0)
    op.set_frontend(RULE, OVERFLOW_PROBE)
    return op
