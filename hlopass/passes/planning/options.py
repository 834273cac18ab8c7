"""Prices placements: what each asks of the arrays around it, and what the op itself then costs."""

from __future__ import annotations

from hlopass.ir import Shape
from hlopass.passes.planning.graph import Node
from hlopass.rules import Placement, Rule
from hlopass.sharding import CostModel, Mesh, Sharding
from hlopass.sharding.reshard import Resharder


class Option:
    """One placement of one rule. `shardings`, `numbers` and `tiles` have an entry for each slot."""

    __slots__ = ("flops", "numbers", "placement", "seconds", "shardings", "tiles")

    placement: Placement
    shardings: list[Sharding]
    numbers: list[int]  # of the shardings, for the core
    tiles: list[Shape]
    flops: float  # on each device
    seconds: float


class Pricer:
    """Makes each option once."""

    def __init__(self, mesh: Mesh, cost_model: CostModel) -> None:
        self.mesh, self.cost_model = mesh, cost_model
        self.resharder = Resharder(mesh, cost_model)
        self.tile = self.resharder.tile
        self._options: dict[tuple[Rule, Placement], Option] = {}

    def option(self, node: Node, placement: Placement) -> Option:
        """A valid placement of a node's rule, priced."""
        rule, mesh = node.rule, self.mesh
        option = self._options.get((rule, placement))
        if option is not None:
            return option
        option = self._options[rule, placement] = Option()
        option.placement, option.shardings = placement, rule.shardings(placement)
        slots = list(map(self.tile, node.shapes, option.shardings))
        option.numbers, option.tiles = [number for number, _ in slots], [tile for _, tile in slots]
        option.flops = rule.flops
        if rule.flops:
            for size, axes in zip(rule.sizes, placement.axes, strict=True):
                option.flops *= mesh.tile(size, axes) / size if axes else 1
        # An op that only moves or maps its elements is charged one FLOP for each that it writes.
        written = sum([tile.size for tile in option.tiles[len(rule.operands) :]]) if rule.stores_result else 0
        option.seconds = max(option.flops, written) / self.cost_model.flop_rate
        for traffic in rule.traffic(placement, mesh):
            option.seconds += self.cost_model.seconds(mesh, traffic)
        return option
