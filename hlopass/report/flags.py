"""Finds what a reader should look into: replicated work, ops with no rule, and what was not counted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hlopass.ir import Instruction, Module
from hlopass.ir.flops import flops
from hlopass.passes.verify_spmd.analysis import Analysis
from hlopass.report.counting import Census
from hlopass.report.model import Flag
from hlopass.report.origins import Origins, op_name
from hlopass.rules.fallback import NO_RULE
from hlopass.sharding.units import format_flops

_LEAST_SHARE = 1e-3  # of a device's FLOPs; replicating less than this is cheaper than any collective


def find_flags(module: Module, census: Census, analysis: Analysis, origins: Origins) -> tuple[Flag, ...]:
    """Replicated work first, the most wasteful on top."""
    found: dict[tuple[str, str], list[Instruction]] = defaultdict(list)
    for op in module.instructions():
        if NO_RULE in op.frontend:
            what = f'custom call "{op.target}"' if op.target else op.opcode
            found["no-rule", f"There is no rule for {what}, so every device runs all of it."].append(op)
        elif op.opcode == "recv" and not op.attrs.is_host_transfer:
            found["unpriced", "The bytes of send and recv are not counted."].append(op)
    for loop in census.uncounted_loops:
        found["unknown-trips", "The trips of this loop are not known, so what it runs counts once."].append(loop)
    flags = [*_replicated_work(census, analysis), *[(*key, ops) for key, ops in found.items()]]
    return tuple(Flag(kind, text, op_name(ops[0]), origins.source(ops[0]), len(ops)) for kind, text, ops in flags)


def _replicated_work(census: Census, analysis: Analysis) -> Iterator[tuple[str, str, list[Instruction]]]:
    folded: dict[tuple[object, ...], list[Instruction]] = defaultdict(list)
    wasted: dict[tuple[object, ...], float] = defaultdict(float)
    for op, runs in census.total.products.items():
        if (copies := analysis.copies(op)) > 1:
            key = (op.opcode, op.shape.plain, copies, op.metadata.stack_frame_id, op.metadata.source_line)
            folded[key].append(op)
            wasted[key] += flops(op) * runs * (1 - 1 / copies)
    total = census.total.flops
    for kind in sorted(wasted, key=lambda kind: -wasted[kind]):
        if wasted[kind] > _LEAST_SHARE * total:
            opcode, shape, repeats = kind[:3]
            share = wasted[kind] / total
            saving = f"splitting it would save {format_flops(wasted[kind])}, {share:.1%} of a device's work"
            yield "replicated-work", f"{repeats} devices compute the same {opcode} of {shape}; {saving}.", folded[kind]
