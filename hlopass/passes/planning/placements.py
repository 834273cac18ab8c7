"""Lists the placements that a rule can take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from hlopass.rules import Placement, Rule
from hlopass.sharding import Mesh
from hlopass.sharding.annotations import Constraint
from hlopass.sharding.mesh import Axes

_MAX_PADDING = 1.34  # how much larger uneven tiles may make a dimension, unless the user's shardings lead there
_SHORT_UNIT = 3  # sub-axes. A longer one has too many ways to be split, so it is only where no factor can take it.
_PARTIAL = -1


def mesh_units(mesh: Mesh, constraints: Iterable[Constraint]) -> list[Axes]:
    """The runs of sub-axes that are placed as one: the named axes, cut wherever a constraint cuts them."""
    starts = {axes[0] for axes in mesh.axes.values() if axes}
    for run in {run for c in constraints for axes in (*c.dims, c.manual, c.partial) if axes for run in mesh.runs(axes)}:
        starts |= {run[0], run[-1] + 1}
    return [tuple(range(*span)) for span in itertools.pairwise(sorted(starts | {len(mesh.primes)}))]


def is_valid(rule: Rule, placement: Placement, mesh: Mesh, constraint: Constraint | None) -> bool:
    """Whether the rule can build a placement that uses each axis once, and the constraint allows it."""
    axes, sizes, count = placement.axes, rule.sizes, mesh.count
    if constraint is not None and (placement.partial != constraint.partial or not constraint.allows(axes)):
        return False
    for factor in rule.even:
        if sizes[factor] % count(axes[factor]) and not (constraint and constraint.dims[factor] == axes[factor]):
            return False
    for dims in (*rule.operands, *rule.results):
        for dim in dims:
            for major, minor in itertools.combinations(dim, 2) if len(dim) > 1 else ():
                if axes[minor] and count(axes[major]) != sizes[major]:
                    return False
    return rule.accepts(placement, mesh)


def nearest_valid(rule: Rule, axes: tuple[Axes, ...], mesh: Mesh, constraint: Constraint | None) -> Placement:
    """The valid placement that keeps the most of `axes`."""
    partial = constraint.partial if constraint else ()
    floor = constraint.dims if constraint else ((),) * len(axes)
    level = [axes]
    while level:
        for cuts, form in itertools.product(level, range(rule.forms)):
            if is_valid(rule, placement := Placement(cuts, partial, 0, form), mesh, constraint):
                return placement
        shorter = (
            (*cuts[:at], cuts[at][:-1], *cuts[at + 1 :])
            for cuts in level
            for at in reversed(range(len(cuts)))
            if len(cuts[at]) > len(floor[at])
        )
        level = list(dict.fromkeys(shorter))[:64]
    return Placement(floor, partial)


def variations(
    rule: Rule, start: Placement, units: Sequence[Axes], throughs: Sequence[int], mesh: Mesh, kept: Constraint | None
) -> Iterator[Placement]:
    """Every valid way to move `units`, with all other axes as in `start`.

    `throughs` are the rule's linear sets that may have a partial operand.
    """
    fixed = {axis for axes in (*kept.dims, kept.partial, kept.barred) for axis in axes} if kept else set()
    units = [free for unit in units if (free := tuple([axis for axis in unit if axis not in fixed]))]
    moved = {axis for unit in units for axis in unit}
    rest = tuple([tuple([axis for axis in axes if axis not in moved]) for axes in (*start.axes, start.partial)])
    factors = [f for f, size in enumerate(rule.sizes) if size > 1 and (kept is None or kept.open[f])]
    layouts = [rest]
    for unit in units:
        may_split = len(unit) <= _SHORT_UNIT or all([rule.sizes[factor] % mesh.count(unit) for factor in factors])
        settings = factors, bool(throughs), rule, mesh, may_split
        layouts = [new for layout in layouts for new in _insertions(layout, unit, *settings)]
    for layout in layouts:
        partial = tuple(sorted(layout[_PARTIAL]))
        for through in throughs if partial and kept is None else (0,):
            for form in range(rule.forms):
                if is_valid(rule, placement := Placement(layout[:_PARTIAL], partial, through, form), mesh, kept):
                    yield placement


def _insertions(
    layout: tuple[Axes, ...],
    unit: Axes,
    factors: Sequence[int],
    may_be_partial: bool,
    rule: Rule,
    mesh: Mesh,
    may_split: bool,
) -> Iterator[tuple[Axes, ...]]:
    """`layout` has each factor's axes and then the partial ones. A unit too large for a factor is split in two."""
    yield layout
    if may_be_partial:
        yield (*layout[:_PARTIAL], layout[_PARTIAL] + unit)
    for factor in factors:
        axes, size = layout[factor], rule.sizes[factor]
        fitting = len(unit)
        while fitting and size % mesh.count(axes + unit[:fitting]):
            fitting -= 1
        if 0 < fitting < len(unit) and may_split:
            split = (*layout[:factor], axes + unit[:fitting], *layout[factor + 1 :])
            others = [other for other in factors if other != factor]
            yield from _insertions(split, unit[fitting:], others, may_be_partial, rule, mesh, may_split=False)
        if fitting == len(unit) or mesh.tile(size, axes + unit) * mesh.count(axes + unit) <= _MAX_PADDING * size:
            for at in itertools.accumulate(map(len, mesh.runs(axes)), initial=0) if axes else (0,):
                yield (*layout[:factor], axes[:at] + unit + axes[at:], *layout[factor + 1 :])
