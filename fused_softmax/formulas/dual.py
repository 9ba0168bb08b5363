"""Dual numbers of float32 expressions. Run on them, a derivative's formula also gives its own derivative."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.expressions import FORMULAS, real
from fused_softmax.runtime.language.tracing import Expr, settled


class Expressions:
    """The `Algebra` of float32 expressions."""

    def real(self, number: float) -> Expr:
        return real(number)

    def where(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        return T.Select(condition, yes, no)

    def apply(self, op: str, *operands: Expr) -> Expr:
        return FORMULAS[op](*operands)

    def settled(self, value: Expr) -> Expr:
        return settled(value)


@dataclass(frozen=True, eq=False)
class Dual:
    """A value and its tangent. A constant has None and not 0, because 0 times infinity is NaN."""

    value: Expr
    tangent: Expr = None

    @classmethod
    def of(cls, x: Any) -> "Dual":
        """Returns `x`, or if it is a number or an expression, that constant."""
        if isinstance(x, Dual):
            return x
        return cls(real(x) if isinstance(x, int | float) else x)

    @property
    def tangent_or_zero(self) -> Expr:
        return real(0) if self.tangent is None else self.tangent

    def __add__(self, other: Any) -> "Dual":
        return _apply("add", self, other)

    def __radd__(self, other: Any) -> "Dual":
        return _apply("add", other, self)

    def __sub__(self, other: Any) -> "Dual":
        return _apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Dual":
        return _apply("sub", other, self)

    def __mul__(self, other: Any) -> "Dual":
        return _apply("mul", self, other)

    def __rmul__(self, other: Any) -> "Dual":
        return _apply("mul", other, self)

    def __truediv__(self, other: Any) -> "Dual":
        return _apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Dual":
        return _apply("div", other, self)

    def __neg__(self) -> "Dual":
        return _apply("neg", self)

    def __gt__(self, other: Any) -> Expr:
        return self.value > Dual.of(other).value

    def __eq__(self, other: Any) -> Expr:
        return self.value == Dual.of(other).value


class Duals(Expressions):
    """The `Algebra` of dual numbers."""

    def real(self, number: float) -> Dual:
        return Dual.of(number)

    def where(self, condition: Expr, yes: Dual, no: Dual) -> Dual:
        value = T.Select(condition, yes.value, no.value)
        if yes.tangent is None and no.tangent is None:
            return Dual(value)
        return Dual(value, T.Select(condition, yes.tangent_or_zero, no.tangent_or_zero))

    def apply(self, op: str, *operands: Dual) -> Dual:
        return _apply(op, *operands)

    def settled(self, value: Dual) -> Dual:
        return value  # each operation has settled its result


def _apply(op: str, *given: Any) -> Dual:
    operands = [Dual.of(x) for x in given]
    values = [x.value for x in operands]
    result = settled(FORMULAS[op](*values))
    if all(x.tangent is None for x in operands):
        return Dual(result)
    factors = DERIVATIVES[op](Expressions(), result, *values)
    terms = [factor * x.tangent for factor, x in zip(factors, operands, strict=True) if x.tangent is not None]
    return Dual(result, settled(sum(terms)))
