"""The primitive operations that a traced function is made of. Exported programs store their names."""

from typing import NamedTuple

MAX_STEPS = 1000  # so many take seconds to compile for a CPU, and minutes for a GPU

# PyTorch's names. expressions.py has the formula of each, and derivatives.py its derivatives.
REAL = ("div", "exp2", "expm1", "log", "log1p", "sqrt", "pow", "tanh", "sigmoid", "erf", "sin", "cos", "atan")
ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "fmod", "floor", "round", "detach")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Step(NamedTuple):
    """One operation: a name above, "constant", "cast", "where", "quotient" (truncating), or a tracer's."""

    op: str
    dtype: str  # of the result
    operands: tuple[int, ...] = ()  # earlier steps
    value: float = 0  # of a constant, or the index of the tensor that the step reads
