"""How often a `while` loop runs."""

from __future__ import annotations

import re

from hlopass.ir.graph import Instruction
from hlopass.ir.literals import splat_value

_FLIPPED = {"GT": "LT", "GE": "LE"}


def trip_count(loop: Instruction) -> int | None:
    """The trips of a loop that states them, or that counts to a constant; else None."""
    stated = re.search(rb'known_trip_count":\s*\{"n":\s*"?(\d+)', loop.attrs.backend_config)
    if stated:
        return int(stated[1])
    body, condition = loop.called
    test, start, end = _source(condition.root), _source(loop.operands[0]), _source(body.root)
    if test.opcode != "compare" or start.opcode != "tuple" or end.opcode != "tuple":
        return None
    direction, (counter, bound) = test.attrs.comparison_direction, test.operands
    if direction in _FLIPPED:
        direction, counter, bound = _FLIPPED[direction], bound, counter
    index = _state_index(counter)
    if index is None or direction not in ("LT", "LE") or not counter.shape.is_integer:
        return None
    bound_index = _state_index(bound)
    if bound_index is not None and _state_index(end.operands[bound_index]) == bound_index:
        bound = start.operands[bound_index]
    first, limit, step = splat_value(start.operands[index]), splat_value(bound), _step(end.operands[index], index)
    if not (isinstance(first, int) and isinstance(limit, int) and isinstance(step, int) and step > 0):
        return None
    return len(range(first, limit + (direction == "LE"), step))


def _step(update: Instruction, index: int) -> object:
    update = _source(update)
    if update.opcode == "add":
        for counter, step in (update.operands, update.operands[::-1]):
            if _state_index(counter) == index:
                return splat_value(step)
    return None


def _state_index(instruction: Instruction) -> int | None:
    """Which element of the loop's state this is, if it is one."""
    instruction = _source(instruction)
    if instruction.opcode == "get-tuple-element" and instruction.operands[0].opcode == "parameter":
        return int(instruction.attrs.tuple_index)
    return None


def _source(instruction: Instruction) -> Instruction:
    while instruction.opcode == "copy" or instruction.target == "Sharding":
        instruction = instruction.operands[0]
    return instruction
