"""The options that all planning passes take."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.ir import HloError, Module
from hlopass.ir.names import PARTITIONED
from hlopass.passes.base import Pass
from hlopass.sharding import CostModel


@dataclass(frozen=True, kw_only=True)
class PlanningPass(Pass):
    """`interconnect` and `links` are as in `CostModel.of`; the three numbers override the former."""

    interconnect: str | None = None
    latency: float | None = None
    bandwidth: float | None = None
    flop_rate: float | None = None
    links: tuple[str, ...] = ()

    @property
    def cost_model(self) -> CostModel:
        """The model that the options describe."""
        return CostModel.of(self.interconnect, self.latency, self.bandwidth, self.flop_rate, self.links)

    @property
    def cost_options(self) -> dict[str, object]:
        """The options, for another planning pass."""
        return {name: getattr(self, name) for name in PlanningPass.__dataclass_fields__ if name != "name"}


def is_partitioned(module: Module) -> bool:
    """Whether hlopass has partitioned the module, which it never does twice. Raises if XLA has."""
    if PARTITIONED in module.frontend:
        return True
    if module.entry.name.endswith("_spmd") or module.attrs.has("spmd_output_sharding"):
        raise HloError("XLA has partitioned this module already; use its `before_optimizations` dump")
    return False
