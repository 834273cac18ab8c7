"""Writes a sum of terms as a mixed-integer program, and has HiGHS solve it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import optimize, sparse

from hlopass.passes.auto_sharding.terms import Array, Terms

_GOOD_ENOUGH = 1e-4  # a gap at which to stop
_SCALE = 1e5  # of a typical objective: HiGHS's tolerances are absolute


def minimize(
    objective: Terms, typical: float, limits: Sequence[tuple[Terms, float]], seconds: float
) -> tuple[list[int], float] | None:
    """The values of the least `objective` within `limits`, and a lower bound. None if none were found in time.

    There is a binary column for each value of each variable. A pair has a column for each entry of its
    matrices, and these add up, by rows and by columns, to those of its two variables.
    """
    functions, sizes = [objective, *[terms for terms, _ in limits]], objective.sizes
    starts = list(itertools.accumulate(sizes, initial=0))
    blocks = [[np.concatenate(terms.single)] for terms in functions]
    entries = [(np.repeat(np.arange(len(sizes)), sizes), np.arange(starts[-1]), np.ones(starts[-1]))]
    rows, columns = len(sizes), starts[-1]
    for pair, matrix in objective.pairs.items():
        stack = np.stack([terms.pairs.get(pair, 0 * matrix) for terms in functions])
        # Values that no matrix tells apart share their columns.
        stack, by_first = np.unique(stack, axis=1, return_inverse=True)
        stack, by_second = np.unique(stack, axis=2, return_inverse=True)
        cells = np.indices(stack.shape[1:]).reshape(2, -1)
        for variable, merged, cell in zip(pair, (by_first.ravel(), by_second.ravel()), cells, strict=True):
            entries.append((rows + cell, columns + np.arange(cell.size), np.ones(cell.size)))
            entries.append((rows + merged, starts[variable] + np.arange(merged.size), -np.ones(merged.size)))
            rows += merged.max() + 1
        columns += cells.shape[1]
        for block, layer in zip(blocks, stack, strict=True):
            block.append(layer.ravel())
    row, column, weight = map(np.concatenate, zip(*entries, strict=True))
    totals = (np.arange(rows) < len(sizes)).astype(float)
    constraints = [
        optimize.LinearConstraint(sparse.csr_array((weight, (row, column)), (rows, columns)), totals, totals)
    ]
    costs, *uses = map(np.concatenate, blocks)
    for use, (_, limit) in zip(uses, limits, strict=True):
        constraints.append(optimize.LinearConstraint(_scaled(use, limit)[None], -np.inf, _SCALE))
    result = optimize.milp(
        _scaled(costs, typical),
        constraints=constraints,
        integrality=np.arange(columns) < starts[-1],
        bounds=optimize.Bounds(0, 1),
        options={"time_limit": seconds, "mip_rel_gap": _GOOD_ENOUGH},
    )
    if result.x is None:
        return None
    values = [int(result.x[start:stop].argmax()) for start, stop in itertools.pairwise(starts)]
    return values, float(result.mip_dual_bound) * typical / _SCALE


def _scaled(array: Array, unit: float) -> Array:
    return np.minimum(array * (_SCALE / max(unit, 1e-30)), _SCALE * 1e6)
