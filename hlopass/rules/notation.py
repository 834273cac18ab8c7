"""Reads rules that are written as text: hlopass's one-line form, and the form that JAX puts on an instruction."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from hlopass.ir import HloError

REST = "..."
WHOLE = "_"

Array = tuple[tuple[str, ...], ...]
"""For each dimension, the names of its factors, major first."""

_NAME = r"[A-Za-z_]\w*"
_DIMENSION = re.compile(rf"\s*(\.\.\.|{_NAME}|\(\s*{_NAME}(?:\s+{_NAME})*\s*\))\s*")
_SHARDY = re.compile(r"#sdy\.op_sharding_rule<\((.*?)\)\s*->\s*\((.*?)\)(.*)>")
_SHARDY_FACTOR = re.compile(r"z_\d+|[a-z]")


class Notation(NamedTuple):
    """The factors of a custom call's operands and results, by name."""

    text: str
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    replicated: frozenset[str]
    summed: frozenset[str]
    sizes: Mapping[str, int]


def parse(text: str, replicated: str = "", summed: str = "", sizes: Mapping[str, int] | None = None) -> Notation:
    """From the form `b s d, d -> b s d`."""
    sides = text.split("->")
    if len(sides) != 2:
        raise HloError(f'the rule "{text}" needs one "->" between operands and results, as in "b d, d -> b d"')
    operands, results = (tuple(_array(part, text) for part in side.split(",")) for side in sides)
    kept, folded = (frozenset(names.replace(",", " ").split()) for names in (replicated, summed))
    used = {name for array in operands + results for dim in array for name in dim}
    if unknown := sorted({*kept, *folded, *(sizes or ())} - used):
        raise HloError(f'the rule "{text}" has no factor {unknown[0]!r}')
    if both := sorted(kept & folded):
        raise HloError(f'in the rule "{text}", the factor {both[0]!r} cannot be both replicated and summed')
    if any(not isinstance(size, int) or size < 1 for size in (sizes or {}).values()):
        raise HloError(f'in the rule "{text}", the sizes of factors must be whole numbers from 1, not {sizes}')
    return Notation(text, operands, results, kept, folded, dict(sizes or {}))


def _array(part: str, text: str) -> Array:
    if _DIMENSION.sub("", part).strip() or part.count(REST) > 1:
        forms = "a name, names in parentheses, _, or (once) ..."
        raise HloError(f'in the rule "{text}", cannot read "{part.strip()}": a dimension is {forms}')
    return tuple(tuple(dim.strip("()").split()) for dim in _DIMENSION.findall(part))


def parse_shardy(text: str) -> Notation:
    """From the form `#sdy.op_sharding_rule<([i, jk])->([i, j]) {i=8, j=2, k=3} reduction={k}, custom>`."""
    match = _SHARDY.fullmatch(text.strip())
    if match is None:
        raise HloError(f"cannot read the sharding rule {text}")

    def arrays(side: str) -> tuple[Array, ...]:
        listed = [re.findall(r"[^,\s]+", array) for array in re.findall(r"\[(.*?)\]", side)]
        return tuple(tuple(tuple(_SHARDY_FACTOR.findall(dim)) for dim in dims) for dims in listed)

    sets = {kind: frozenset(_SHARDY_FACTOR.findall(names)) for kind, names in re.findall(r"(\w+)=\{(.*?)\}", match[3])}
    none: frozenset[str] = frozenset()
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", match[3])}
    replicated = sets.get("need_replication", none) | sets.get("permutation", none)
    return Notation(text, arrays(match[1]), arrays(match[2]), replicated, sets.get("reduction", none), sizes)
