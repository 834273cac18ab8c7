"""Ops whose result at an index depends on their operands at that index alone."""

from __future__ import annotations

import cmath
from collections.abc import Hashable

from hlopass.ir import Instruction
from hlopass.ir.elementwise import ELEMENTWISE
from hlopass.ir.literals import splat_value
from hlopass.rules.base import Rule
from hlopass.rules.registry import rule

_LINEAR: dict[str, list[tuple[int, ...]]] = {
    "add": [(0, 1)],
    "subtract": [(0, 1)],
    "negate": [(0,)],
    "copy": [(0,)],
    "real": [(0,)],
    "imag": [(0,)],
    "multiply": [(0,), (1,)],
    "select": [(1, 2)],
}
_EXACT_WIDENINGS = {("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("bf16", "f64"), ("f32", "f64")}


@rule(*ELEMENTWISE, "map")
class Elementwise(Rule):
    """Any dimension is cut with no communication. Partial sums pass through the linear ones."""

    passes_through = True

    def __init__(self, op: Instruction) -> None:
        self.results = [self.factors(leaf.dims) for leaf in op.shape.leaves]
        if op.shape.is_tuple:  # a copy
            self.operands = self.results
            return
        self.operands = [self.results[0] if operand.shape.dims else () for operand in op.operands]
        if op.opcode == "convert":
            self.linear = [(0,)] if (op.operands[0].shape.dtype, op.shape.dtype) in _EXACT_WIDENINGS else ()
        elif op.shape.dtype != "pred":
            self.linear = _LINEAR.get(op.opcode, ())


@rule("divide")
class Divide(Elementwise):
    """Elementwise. Partial sums pass through a division by a constant other than zero."""

    @classmethod
    def context(cls, op: Instruction) -> Hashable:
        divisor = splat_value(op.operands[1])
        return not op.shape.is_integer and divisor is not None and divisor != 0 and cmath.isfinite(divisor)

    def __init__(self, op: Instruction) -> None:
        super().__init__(op)
        self.linear = [(0,)] if self.context(op) else ()


@rule("bitcast-convert")
class BitcastConvert(Rule):
    """Elementwise, but for the last dimension that a change of width adds or removes."""

    passes_through = True

    def __init__(self, op: Instruction) -> None:
        operand = op.operands[0].shape
        shared = self.factors(operand.dims if operand.rank < op.shape.rank else op.shape.dims)
        self.operands = [(*shared, ())[: operand.rank]]
        self.results = [(*shared, ())[: op.shape.rank]]
