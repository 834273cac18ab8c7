"""Floating-point operations in matrix products and convolutions, which dominate a model's work."""

from __future__ import annotations

import math

from hlopass.ir.graph import Instruction


def flops(instruction: Instruction) -> int:
    """Two for each multiply-add of a `dot`, `ragged-dot` or `convolution`, and 0 for any other op.

    A convolution is counted at every position of its window, padding included.
    """
    opcode, attrs, result = instruction.opcode, instruction.attrs, instruction.shape
    if opcode == "dot":
        left = instruction.operands[0].shape.dims
        summed = math.prod(left[dim] for dim in attrs.dot_dimension_numbers.lhs_contracting_dimensions)
        return 2 * result.size * summed
    if opcode == "ragged-dot":
        # Each element on the left belongs to one group, and meets each free position on the right once.
        left_shape, right_shape = instruction.operands[0].shape, instruction.operands[1].shape
        numbers = attrs.ragged_dot_dimension_numbers
        dot = numbers.dot_dimension_numbers
        bound = {*dot.rhs_batch_dimensions, *dot.rhs_contracting_dimensions, *numbers.rhs_group_dimensions}
        return 2 * left_shape.size * math.prod(n for dim, n in enumerate(right_shape.dims) if dim not in bound)
    if opcode == "convolution":
        features: int = result.dims[attrs.convolution_dimension_numbers.output_feature_dimension]
        return 2 * result.size * instruction.operands[1].shape.size // max(features, 1)
    return 0
