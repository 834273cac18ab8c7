"""The options that each op has when the inputs are free."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from hlopass.passes.planning.menus import Menus
from hlopass.passes.planning.options import Option
from hlopass.passes.planning.planner import Plan
from hlopass.sharding.mesh import Axes

_SPARE_FLOPS = 1.2  # over an op's least, for the padding of uneven tiles
_CUT_STATE = 0.003  # of the time to send the array


def menus_with_free_inputs(plan: Plan, units: Sequence[Axes]) -> Menus:
    """No option has devices repeat a matrix product.

    Data parallelism sends the same bytes with its state whole or cut. A small surcharge breaks that
    tie, so that an array is cut only if it saves something.
    """
    menus = plan.menus(units)
    lists, of_node = [_least_work(options) for options in menus.lists], list(menus.of_node)
    surcharged: dict[int, int] = {}
    for value in plan.graph.state.values():
        menu = menus.of_node[value.node.number]
        if menu not in surcharged:
            surcharged[menu] = len(lists)
            seconds = _CUT_STATE * value.shape.bytes / plan.pricer.cost_model.bandwidth
            lists.append([_surcharged(option, seconds * any(option.placement.axes)) for option in lists[menu]])
        of_node[value.node.number] = surcharged[menu]
    return Menus(lists, of_node)


def _least_work(options: list[Option]) -> list[Option]:
    least = min(option.flops for option in options)
    return [option for option in options if option.flops <= _SPARE_FLOPS * least]


def _surcharged(option: Option, seconds: float) -> Option:
    option = copy.copy(option)
    option.seconds += seconds
    return option
