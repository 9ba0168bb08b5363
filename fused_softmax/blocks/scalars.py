"""Arithmetic that works alike on Python numbers and on TIR expressions."""

import functools
from collections.abc import Sequence

import tilelang.language as T
from tvm import tirx

from fused_softmax.runtime.language.tracing import Expr


def _all_python(*values: Expr) -> bool:
    return all(isinstance(value, int | float) for value in values)


def require_pair(name: str, value: tuple[Expr, Expr]) -> None:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{name} is {value}: give a tuple of 2, for the rows and for the columns")


def swapped_if(is_transposed: bool, pair: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
    """Returns a shape or a position, with its row and column exchanged if `is_transposed`."""
    row, column = pair
    return (column, row) if is_transposed else (row, column)


def minimum(*values: Expr) -> Expr:
    return min(values) if _all_python(*values) else functools.reduce(T.min, values)


def maximum(*values: Expr) -> Expr:
    return max(values) if _all_python(*values) else functools.reduce(T.max, values)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return maximum(minimum(value, high), low)


def all_of(*conditions: Expr) -> Expr:
    """Logical and, from left to right: a later condition may read what an earlier one found in bounds."""
    if any(condition is False for condition in conditions):
        return False
    undecided = [condition for condition in conditions if condition is not True]
    return tirx.all(*undecided) if undecided else True


def any_of(*conditions: Expr) -> Expr:
    """Logical or, with no branch: it evaluates every condition."""
    return functools.reduce(T.bitwise_or, conditions)


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Divides operands that are not negative, without the sign fix-up that `//` emits."""
    return dividend // divisor if _all_python(dividend, divisor) else T.truncdiv(dividend, divisor)


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    """The remainder of operands that are not negative, without the sign fix-up that `%` emits."""
    return dividend % divisor if _all_python(dividend, divisor) else T.truncmod(dividend, divisor)


def tiles_in(length: Expr, size: Expr) -> Expr:
    """How many tiles of `size` cover `length`, which is not negative."""
    return quotient(length + size - 1, size)
