"""Shape checks of constants and of ops that work on each element alone."""

from __future__ import annotations

from hlopass.ir.shape import Shape, bit_width
from hlopass.ir.verifier.op import Op, checks, is_array, require, require_count, require_dims

_REAL_PART = {"c64": "f32", "c128": "f64"}
_COMPLEX = {real: whole for whole, real in _REAL_PART.items()}
_DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


@checks("parameter partition-id replica-id rng-get-and-update-state")
def _leaf(op: Op) -> None:
    op.takes(0)
    if op.opcode.endswith("-id"):
        op.gives(Shape("u32"))


@checks("constant")
def _constant(op: Op) -> None:
    op.takes(0)
    proto = op.attrs.to_proto()  # not `attrs.literal`, which would keep a copy of a large constant
    if not proto.literal.ByteSize():  # elided
        return
    op.gives(Shape.from_proto(proto.literal.shape))
    field = "preds" if op.shape.dtype == "pred" else f"{op.shape.dtype}s"
    if is_array(op.shape) and bit_width(op.shape.dtype) >= 8 and hasattr(proto.literal, field):
        values = getattr(proto.literal, field)
        wanted = op.shape.bytes if isinstance(values, bytes) else op.shape.size * (1 + op.shape.is_complex)
        require(len(values) == wanted, "its values do not fill its shape")


@checks("iota")
def _iota(op: Op) -> None:
    op.takes(0)
    require_count("iota_dimension", op.attrs.dimensions, 1)
    require_dims("iota_dimension", op.attrs.dimensions, op.shape.rank)


@checks("rng")
def _rng(op: Op) -> None:
    op.arrays(2)
    op.gives_dims(op.shape.dims)
    for number in range(2):
        op.operand_is(number, Shape(op.shape.dtype))


@checks("rng-bit-generator")
def _rng_bit_generator(op: Op) -> None:
    (state,) = op.arrays(1)
    if op.shape.is_tuple:
        require(len(op.shape.elements) == 2, "its shape should be a tuple of the state and the bits")
        op.expect("its new state", op.shape.elements[0], state)


@checks("copy opt-barrier domain")
def _identity(op: Op) -> None:
    op.gives(op.takes(1)[0])


@checks("negate sign")
def _unary(op: Op) -> None:
    op.gives(op.arrays(1)[0])


@checks("acos acosh asin asinh atanh cbrt cosh cosine exponential exponential-minus-one log log-plus-one logistic")
@checks("rsqrt sine sinh sqrt tan tanh ceil erf floor round-nearest-afz round-nearest-even reduce-precision")
def _inexact_unary(op: Op) -> None:
    _unary(op)
    require(op.shape.is_float or op.shape.is_complex, f"it needs floating-point elements, not {op.shape.dtype}")


@checks("add subtract multiply divide remainder maximum minimum power atan2")
def _binary(op: Op) -> None:
    op.operand_is(1, op.arrays(2)[0])
    op.gives(op.operands[0])


@checks("not popcnt count-leading-zeros and or xor shift-left shift-right-arithmetic shift-right-logical")
def _bitwise(op: Op) -> None:
    (_unary if op.opcode in ("not", "popcnt", "count-leading-zeros") else _binary)(op)
    require(op.shape.is_integer or op.shape.dtype == "pred", f"it needs integer or pred elements, not {op.shape.dtype}")


@checks("abs real imag")
def _real_valued(op: Op) -> None:
    (operand,) = op.arrays(1)
    op.gives(operand.with_dtype(_REAL_PART.get(operand.dtype, operand.dtype)))


@checks("complex")
def _complex(op: Op) -> None:
    real, _ = op.arrays(2)
    op.operand_is(1, real)
    require(real.dtype in _COMPLEX, f"it needs f32 or f64 elements, not {real.dtype}")
    op.gives(real.with_dtype(_COMPLEX[real.dtype]))


@checks("is-finite")
def _is_finite(op: Op) -> None:
    op.gives(op.arrays(1)[0].with_dtype("pred"))


@checks("compare")
def _compare(op: Op) -> None:
    op.operand_is(1, op.arrays(2)[0])
    op.gives(op.operands[0].with_dtype("pred"))
    require(op.attrs.comparison_direction in _DIRECTIONS, f"its direction should be one of {', '.join(_DIRECTIONS)}")


@checks("convert")
def _convert(op: Op) -> None:
    op.gives_dims(op.arrays(1)[0].dims)


@checks("stochastic-convert")
def _stochastic_convert(op: Op) -> None:
    operand, random = op.arrays(2)
    op.operand_is(1, random.with_dims(operand.dims))
    op.gives_dims(operand.dims)


@checks("bitcast-convert")
def _bitcast_convert(op: Op) -> None:
    (operand,) = op.arrays(1)
    op.gives_dims(op.shape.dims)
    old, new = bit_width(operand.dtype), bit_width(op.shape.dtype)
    if old < new:
        require(operand.dims[-1:] == (new // old,), f"the last dimension of its operand should be {new // old}")
        op.gives_dims(operand.dims[:-1])
    else:
        op.gives_dims(operand.dims if old == new else (*operand.dims, old // new))


@checks("select")
def _select(op: Op) -> None:
    condition, if_true, _ = op.arrays(3)
    op.operand_is(0, Shape("pred", if_true.dims if condition.dims else ()))
    op.operand_is(2, if_true)
    op.gives(if_true)


@checks("clamp")
def _clamp(op: Op) -> None:
    operand = op.arrays(3)[1]
    for bound in (0, 2):
        op.operand_is(bound, operand if op.operands[bound].dims else Shape(operand.dtype))
    op.gives(operand)


@checks("map")
def _map(op: Op) -> None:
    operands = op.arrays()
    op.callees(1)
    for number, operand in enumerate(operands):
        op.operand_is(number, operand.with_dims(operands[0].dims))
    op.gives_dims(operands[0].dims)
    op.calls(0, "its computation", [Shape(operand.dtype) for operand in operands], Shape(op.shape.dtype))
