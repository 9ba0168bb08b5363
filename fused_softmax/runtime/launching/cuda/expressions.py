"""Evaluates the expressions of a program's host code, as C would."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from fused_softmax.runtime.compiling.records import Constant, Expression, Variable

# By a variable's name: a number, a tensor map, or for a tensor's address the name of the tensor.
Variables = dict[str, Any]


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    if isinstance(a, float):
        return a / b
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _remainder(a: int, b: int) -> int:
    return a - b * _divide(a, b)


def _select(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


OPERATORS: Mapping[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _remainder,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
    "Cast": lambda value: value,  # every result is converted to its dtype
    "Select": _select,
    "if_then_else": _select,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "Not": operator.not_,
    "And": operator.and_,
    "bitwise_and": operator.and_,
    "Or": operator.or_,
    "bitwise_or": operator.or_,
}

_INTEGER_BITS = (8, 16, 32, 64)
# By dtype: the lowest value, and how many values there are.
_INTEGER_RANGES = {f"int{bits}": (-(2 ** (bits - 1)), 2**bits) for bits in _INTEGER_BITS}
_INTEGER_RANGES |= {f"uint{bits}": (0, 2**bits) for bits in _INTEGER_BITS}


def evaluate(expression: Expression, variables: Variables) -> Any:
    if isinstance(expression, Variable):
        return variables[expression.name]
    if isinstance(expression, Constant):
        return expression.value
    operands = [evaluate(each, variables) for each in expression.operands]
    return convert(OPERATORS[expression.operator](*operands), expression.dtype)


def convert(value: Any, dtype: str) -> Any:
    """Returns a number as `dtype` holds it. Integers wrap around."""
    if dtype in _INTEGER_RANGES:
        lowest, count = _INTEGER_RANGES[dtype]
        return (int(value) - lowest) % count + lowest
    return float(value) if "float" in dtype else value
