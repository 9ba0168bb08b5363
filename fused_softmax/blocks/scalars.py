"""Arithmetic that works alike on Python numbers and on TIR expressions."""

import functools

import tilelang.language as T
from tvm import tirx

from fused_softmax.runtime.tracing import Expr


def _all_python(*values: Expr) -> bool:
    return all(isinstance(value, int | float) for value in values)


def minimum(*values: Expr) -> Expr:
    return min(values) if _all_python(*values) else functools.reduce(T.min, values)


def maximum(*values: Expr) -> Expr:
    return max(values) if _all_python(*values) else functools.reduce(T.max, values)


def clamp(value: Expr, least: Expr, most: Expr) -> Expr:
    return maximum(minimum(value, most), least)


def all_of(*conditions: Expr) -> Expr:
    """Tests from left to right, so a later condition may read what an earlier one has found in bounds."""
    if any(condition is False for condition in conditions):
        return False
    undecided = [condition for condition in conditions if condition is not True]
    return tirx.all(*undecided) if undecided else True


def any_of(*conditions: Expr) -> Expr:
    """Tests them all, with no branch."""
    return functools.reduce(T.bitwise_or, conditions)


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """For operands that are not negative. It spares kernels the sign fix-up that `//` emits."""
    return dividend // divisor if _all_python(dividend, divisor) else T.truncdiv(dividend, divisor)


def remainder(dividend: Expr, divisor: Expr) -> Expr:
    """For operands that are not negative."""
    return dividend % divisor if _all_python(dividend, divisor) else T.truncmod(dividend, divisor)


def tiles_in(length: Expr, size: Expr) -> Expr:
    """How many tiles of `size` cover `length`, which is not negative."""
    return quotient(length + size - 1, size)
