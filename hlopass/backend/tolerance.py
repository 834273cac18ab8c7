"""How far two results may differ when only the order of their sums does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from hlopass.backend.inputs import is_inexact
from hlopass.backend.ports import Region
from hlopass.ir import Module
from hlopass.ir.literals import numpy_dtype

_COARSEST_STEP = 2.0**-7  # bf16's; a step of an 8-bit type would excuse real faults
_NOISE_MARGIN = 8


def finite(array: Any) -> Any:
    """Which elements are neither NaN nor infinite."""
    return np.isfinite(array) if is_inexact(array.dtype) else np.ones(array.shape, bool)


def rounding_step(module: Module) -> float:
    """The fraction by which rounding in the module's narrowest floating-point type moves a value."""
    leaves = {leaf for instruction in module.instructions() for leaf in instruction.shape.leaves}
    dtypes = {leaf.dtype for leaf in leaves if leaf.is_float or leaf.is_complex}
    return min(4 * max([_epsilon(numpy_dtype(dtype)) for dtype in dtypes], default=0), _COARSEST_STEP)


def mismatches(actual: Any, expected: Any, region: Region, nearby: Sequence[Any] = ()) -> Any:
    """Which elements of `actual` differ from those in `region` of `expected`.

    Floating-point values may differ by a small fraction of the array's largest. `nearby` are results
    for inputs one rounding step away: they show what rounding does to a badly conditioned program,
    and which discrete values, such as an argmax, it can flip.
    """
    wanted = expected[region]
    with np.errstate(all="ignore"):
        wrong = np.asarray((actual != wanted) & ((actual == actual) | (wanted == wanted)))
        if not wrong.any():
            return wrong
        if not is_inexact(expected.dtype):
            for other in nearby:
                wrong &= other[region] == wanted
            return wrong
        epsilon = _epsilon(expected.dtype)
        wide = expected.dtype if expected.dtype.itemsize >= 4 else np.float32
        expected = expected.astype(wide, copy=False)
        allowed = _largest(expected) * (256 * epsilon if epsilon < 1e-6 else min(4 * epsilon, 0.25))
        noise = 0.0
        for other in nearby:
            noise = max(noise, _largest(other.astype(wide, copy=False) - expected))
            wrong &= np.isfinite(other[region]) == np.isfinite(wanted)  # on the edge of overflow
        return wrong & ~(np.abs(actual.astype(wide) - expected[region]) <= allowed + _NOISE_MARGIN * noise)


def _largest(array: Any) -> float:
    return float(np.max(np.abs(array), where=np.isfinite(array), initial=0))


def _epsilon(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).eps)
