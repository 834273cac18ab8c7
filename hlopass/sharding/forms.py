"""Tells apart the forms that a module can be in: whole, with manual regions, or per-device."""

from __future__ import annotations

import re

from hlopass.ir import Instruction, Module
from hlopass.ir.collectives import collective_kind, device_counts
from hlopass.ir.names import MANUAL_BOUNDARIES
from hlopass.sharding.inference import mesh_of
from hlopass.sharding.record import whole_shapes


def has_manual_regions(module: Module) -> bool:
    """Whether part of the module, such as the body of a `shard_map`, is written for one device."""
    return any(instruction.target in MANUAL_BOUNDARIES for instruction in module.instructions())


def is_per_device(module: Module) -> bool:
    """Whether all of the module is written for one device of several, by hlopass, by XLA or by hand."""
    if whole_shapes(module) is not None or module.attrs.has("spmd_output_sharding"):
        return True
    if re.search(r"\.\d+_spmd$", module.entry.name):  # all that XLA's text keeps of having been partitioned
        return True
    return any(map(_spans_partitions, module.instructions())) and not has_manual_regions(module)


def _spans_partitions(op: Instruction) -> bool:
    return op.opcode == "partition-id" or bool(collective_kind(op) and op.attrs.channel_id)


def partition_count(module: Module) -> int:
    """The number of partitions: from the header, else from the collectives and the shardings."""
    if module.num_partitions > 1:
        return module.num_partitions
    return max(device_counts(module)[0], mesh_of(module).size)
