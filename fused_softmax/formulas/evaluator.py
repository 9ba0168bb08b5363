"""Emits the TileLang code of elementwise steps.

Each step is stored in a variable, which hides it from TileLang's simplifier: that one ignores NaN.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilelang.language as T
import torch
from tvm import tirx

from fused_softmax.formulas.expressions import FORMULAS, constant, is_real
from fused_softmax.formulas.steps import COMPARISONS, Step
from fused_softmax.runtime.language.tracing import Expr, settled

_ENDING_IN_A_PRODUCT = ("mul", "div", "exp", "sigmoid", "sin", "cos")
_DIVISIONS = {"quotient": T.truncdiv, "fmod": T.truncmod}  # of integers

# Bounds on the operands' magnitudes -> a bound on an integer result's magnitude.
_BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("add", "sub"), operator.add),
    **dict.fromkeys(("neg", "abs", "cast", "maximum", "minimum", "where"), lambda *bounds: max(bounds)),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), lambda *bounds: 2 * max(bounds)),
    "mul": operator.mul,
    "fmod": min,
    "quotient": lambda dividend, _: dividend,
}


class Value(NamedTuple):
    """A step's result. A boolean is the integer 0 or 1."""

    expr: Expr
    bound: float  # on its magnitude: integers that provably fit are computed in 32 bits
    is_safe_divisor: bool = False  # it is the constant `bound`, and positive


class Evaluator:
    """Emits steps in the kernel that has `args`. An integer divisor of 0 sets `out_of_bounds`."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self.out_of_bounds: Expr = 0

    def evaluate(self, step: Step, operands: Sequence[Value]) -> Value:
        """Emits a constant or an elementwise operation."""
        bound = _bound(step, operands)
        held = _held_dtype(step, bound)
        if step.op == "constant":
            result = constant(step.value, held) if "float" in held else tirx.const(step.value, "int64")
            is_safe_divisor = step.dtype in ("int32", "int64") and 0 < step.value < 2**31
            return _held(step, result, bound)._replace(is_safe_divisor=is_safe_divisor)
        exprs = [operand.expr for operand in operands]
        if len(set(step.operands)) < len(exprs):  # x == x would become true, and x - x 0
            exprs = list(map(settled, exprs))
        return _held(step, self._operate(step.op, exprs, held, operands[-1].is_safe_divisor), bound)

    def take(self, step: Step, result: Expr, bound: float = math.inf) -> Value:
        """Holds the result of a step that the caller has computed, such as an input."""
        return _held(step, result, min(bound, _bound(step, ())))

    def _operate(self, op: str, operands: list[Expr], held: str, has_safe_divisor: bool) -> Expr:
        if op != "cast" and not is_real(operands[-1]):
            is_wide = "shift" in op or "int64" in (held, *(operand.dtype for operand in operands))
            operands = [T.cast(operand, "int64" if is_wide else "int32") for operand in operands]
        gives_float = "float" in held
        if op in ("quotient", "fmod") and not gives_float:
            return _DIVISIONS[op](*operands) if has_safe_divisor else self._divide(op, *operands)
        result = FORMULAS[op](*operands)
        return unfused(result, self._args) if gives_float and op in _ENDING_IN_A_PRODUCT else result

    def _divide(self, op: str, dividend: Expr, divisor: Expr) -> Expr:
        """Integer division that cannot trap, as a CPU would on x / 0 and on INT_MIN / -1."""
        self.out_of_bounds = settled(self.out_of_bounds | T.cast(divisor == 0, "int32"))
        safe = settled(T.Select(T.Or(divisor == 0, divisor == -1), T.cast(1, divisor.dtype), divisor))
        if op == "fmod":
            return T.truncmod(dividend, safe)
        return T.Select(divisor == -1, -dividend, T.truncdiv(dividend, safe))


def unfused(product: Expr, args: Any) -> Expr:
    """Rounds a product now. A compiler might fuse it with a later sum in one kernel and not in another.

    Adding a run-time -0 changes no value, whether it is fused or not.
    """
    return settled(product + T.cast(args.minus_zero, product.dtype))


def _held(step: Step, result: Expr, bound: float) -> Value:
    """Converts a step's result to its dtype, and stores it in a variable."""
    dtype = getattr(torch, step.dtype)
    if dtype == torch.bool and step.op not in COMPARISONS:
        result = FORMULAS["ne"](result, T.cast(0, result.dtype))
    elif dtype.itemsize < 4 and dtype != torch.bool:  # it wraps around as the narrow type would
        result = settled(T.cast(result, step.dtype))
    return Value(settled(T.cast(result, _held_dtype(step, bound))), bound)


def _held_dtype(step: Step, bound: float) -> str:
    """Returns the type of the variable that holds a step's result."""
    if getattr(torch, step.dtype).is_floating_point:
        return step.dtype
    return "int32" if bound <= torch.iinfo(torch.int32).max else "int64"


def _bound(step: Step, operands: Sequence[Value]) -> float:
    """Returns a bound on the magnitude of a step's result."""
    dtype = getattr(torch, step.dtype)
    if dtype.is_floating_point:
        return math.inf
    if dtype == torch.bool:
        return 1
    if step.op == "constant":
        return abs(step.value)
    if dtype.itemsize < 4:
        return 2**16  # beyond any integer of 8 or 16 bits
    bound = _BOUNDS[step.op](*(operand.bound for operand in operands)) if step.op in _BOUNDS else math.inf
    if step.op == "quotient" and operands[1].is_safe_divisor:
        bound /= operands[1].bound
    return min(bound, torch.iinfo(dtype).max)
