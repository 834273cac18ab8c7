"""The sentence that explains a collective."""

from __future__ import annotations

from hlopass.ir import Instruction
from hlopass.ir.names import MANUAL
from hlopass.report.origins import consumer, producer
from hlopass.sharding.builder import CAUSE

_ACTIONS = {
    "all-gather": "gathers {dimension}{value} over {axes}",
    "all-reduce": "combines the parts of {value} over {axes}",
    "all-to-all": "moves the split over {axes} of {value} to another dimension",
    "collective-broadcast": "copies {value} from one device along {axes}",
    "collective-permute": "shifts {value} between devices along {axes}",
    "ragged-all-to-all": "exchanges rows of {value} over {axes}",
    "reduce-scatter": "combines the parts of {value} over {axes} and splits {dimension}the result",
}


def cause_of(collective: Instruction, kind: str, axes: str) -> str:
    """The reason that hlopass recorded. For any other collective, what the graph shows it to do."""
    if recorded := collective.frontend.get(CAUSE):
        return recorded
    dimension = "".join(f"dimension {dim} of " for dim in collective.attrs.dimensions[:1])
    action = _ACTIONS[kind].format(dimension=dimension, value=_named(producer(collective)), axes=axes)
    reader = consumer(collective)
    purpose = "the result" if reader.is_root and (reader.opcode == "tuple" or reader is collective) else _named(reader)
    subject = "Written in a manual region: it" if MANUAL in collective.frontend else "It"
    return f"{subject} {action}, for {purpose}."


def _named(op: Instruction) -> str:
    what = "tuple element" if op.opcode == "get-tuple-element" else op.target or op.opcode
    return f"%{op.name}" if op.name.startswith(op.opcode) and not op.target else f"{what} %{op.name}"
