"""The derivatives of the elementwise primitives.

They are written once for two kinds of value: a mod's TileLang expressions, and a fused function's steps.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

Value = Any  # it has Python's arithmetic and comparisons


class Algebra(Protocol):
    """What the formulas need besides Python's operators."""

    def real(self, number: float) -> Value: ...

    def where(self, condition: Value, yes: Value, no: Value) -> Value: ...

    def apply(self, op: str, *operands: Value) -> Value:
        """Applies one of the primitives."""


def _share(m: Algebra, a: Value, b: Value) -> Value:
    """The share of maximum(a, b)'s gradient that goes to `a`."""
    return m.where(a > b, m.real(1), m.where(a == b, m.real(0.5), m.real(0)))


def _of_power(m: Algebra, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    of_base = m.where(b == 0, m.real(0), b * m.apply("pow", a, b - 1))
    of_exponent = m.where(a == 0, m.real(0), y * m.apply("log", a))
    return of_base, of_exponent


# (the algebra, the result, *the operands) -> the derivative with respect to each operand
DERIVATIVES: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda m, y, a, b: (1, 1),
    "sub": lambda m, y, a, b: (1, -1),
    "neg": lambda m, y, x: (-1,),
    "cast": lambda m, y, x: (1,),
    "mul": lambda m, y, a, b: (b, a),
    "div": lambda m, y, a, b: (1 / b, -y / b),
    "fmod": lambda m, y, a, b: (1, (y - a) / b),
    "pow": _of_power,
    "exp": lambda m, y, x: (y,),
    "exp2": lambda m, y, x: (y * math.log(2),),
    "expm1": lambda m, y, x: (y + 1,),
    "log": lambda m, y, x: (1 / x,),
    "log1p": lambda m, y, x: (1 / (1 + x),),
    "sqrt": lambda m, y, x: (0.5 / y,),
    "tanh": lambda m, y, x: (1 - y * y,),
    "sigmoid": lambda m, y, x: (y * (1 - y),),
    "erf": lambda m, y, x: (m.apply("exp2", x * x * -math.log2(math.e)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda m, y, x: (m.apply("cos", x),),
    "cos": lambda m, y, x: (-m.apply("sin", x),),
    "atan": lambda m, y, x: (1 / (1 + x * x),),
    "abs": lambda m, y, x: (2 * _share(m, x, m.real(0)) - 1,),
    "maximum": lambda m, y, a, b: (_share(m, a, b), _share(m, b, a)),
    "minimum": lambda m, y, a, b: (_share(m, b, a), _share(m, a, b)),
}
