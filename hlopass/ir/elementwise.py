"""The ops whose result at each index depends only on their operands at that index."""

UNARY = frozenset((
    "abs", "acos", "acosh", "asin", "asinh", "atanh", "cbrt", "ceil", "convert", "copy", "cosh", "cosine",
    "count-leading-zeros", "erf", "exp2", "exponential", "exponential-minus-one", "floor", "imag", "is-finite", "log",
    "log-plus-one", "log2", "logistic", "negate", "not", "popcnt", "real", "reduce-precision",
    "round-nearest-afz", "round-nearest-even", "rsqrt", "sign", "sine", "sinh", "sqrt", "tan", "tanh",
))  # fmt: skip
BINARY = frozenset((
    "add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "mulhi", "multiply", "or", "power",
    "remainder", "shift-left", "shift-right-arithmetic", "shift-right-logical", "stochastic-convert", "subtract", "xor",
))  # fmt: skip
ELEMENTWISE = UNARY | BINARY | {"clamp", "fma", "select"}
