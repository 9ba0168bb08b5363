"""Emits the TileLang code of a traced mod for one score, and of its derivative with respect to the score.

Each step is stored in a variable, which hides it from TileLang's simplifier: that one ignores NaN.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch
from tvm import tirx

from attention.mods.program import COMPARISONS, Step, decode
from attention.problem import MAX_LENGTH
from fused_softmax.blocks.scores import LOG2_E
from fused_softmax.runtime.storage import widened
from fused_softmax.runtime.tracing import Buffer, Expr, settled


def _real(value: float) -> Expr:
    return tirx.const(value, "float32")


def _constant(value: float, dtype: str = "float32") -> Expr:
    """A float constant, passed as its bits because TileLang prints too few digits."""
    word = dtype.replace("float", "int")
    bits = torch.tensor(value, dtype=torch.float64).to(getattr(torch, dtype)).view(getattr(torch, word))
    return T.reinterpret(settled(tirx.const(bits.item(), word)), dtype)


def _exp2(x: Expr) -> Expr:
    return T.Select(x > 128, _real(math.inf), T.exp2(x))  # the CPU's exp2 never returns inf


def _library(name: str) -> Callable[..., Expr]:
    """A function of the C maths library. TileLang would expand some into less accurate formulas."""
    return lambda *operands: T.call_pure_extern("float32", f"{name}f", *operands)


def _sine(x: Expr, phase: float = 0) -> Expr:
    """sin(x + pi * phase), accurate up to 1e8. The libraries' sinf needs a table, which would spill."""
    angle = settled(T.cast(x, "float64") * _constant(1 / math.pi, "float64") + phase)
    whole, even = (settled(T.call_pure_extern("float64", "rint", each)) for each in (angle, angle / 2))
    rest = settled(T.cast(angle - whole, "float32") * _constant(math.pi))
    series = _real(1)
    for order in range(13, 1, -2):
        series = settled(1 - rest * rest * series * (1 / (order * (order - 1))))
    return T.Select(whole == 2 * even, rest * series, -rest * series)


def _cosine(x: Expr) -> Expr:
    return _sine(x, 0.5)


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def extreme(a: Expr, b: Expr) -> Expr:
        chosen = settled(T.Select(beats(a, b), a, b))
        return T.Select(T.isnan(a), a, chosen) if a.dtype == "float32" else chosen

    return extreme


def _share(a: Expr, b: Expr) -> Expr:
    """The share of maximum(a, b)'s gradient that goes to `a`."""
    return T.Select(a > b, _real(1), T.Select(a == b, _real(0.5), _real(0)))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    power = settled(T.cast(T.Select(exponent < 0, T.cast(base * base == 1, "int32"), 1), base.dtype))
    square = base
    for bit in range(6):  # from 64 on, all but the powers of 0, 1 and -1 overflow
        power = settled(T.Select(exponent & (1 << bit) != 0, power * square, power))
        square = settled(square * square)
    return T.Select(T.And(base == 0, exponent > 0), base, power)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq", "lt", "le", "gt", "ge")},
    **{op: _library(op) for op in ("expm1", "log", "log1p", "sqrt", "erf", "atan", "fmod")},
    "sin": _sine,
    "cos": _cosine,
    "ne": lambda a, b: 1 - T.cast(a == b, "int32"),
    "div": operator.truediv,
    "pow": lambda a, b: (_library("pow") if a.dtype == "float32" else _integer_power)(a, b),
    "exp2": _exp2,
    "tanh": T.tanh,
    "sigmoid": lambda x: 1 / (1 + _exp2(x * -LOG2_E)),
    "abs": lambda x: T.Select(x < 0, -x, x),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "floor": lambda x: _library("floor")(x) if x.dtype == "float32" else x,
    "round": lambda x: _library("rint")(x) if x.dtype == "float32" else x,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": lambda x, bits: T.Select(bits >> 6 == 0, x << (bits & 63), x - x),
    "bitwise_right_shift": lambda x, bits: x >> T.Select(bits >> 6 == 0, bits, T.cast(63, bits.dtype)),
    "where": lambda condition, yes, no: T.Select(condition != 0, yes, no),
    "cast": lambda x: x,
    "detach": lambda x: x,
}

# (result, *operands) -> the derivative with respect to each operand
_DERIVATIVES: dict[str, Any] = {
    "add": lambda *_: (1, 1),
    "sub": lambda *_: (1, -1),
    "neg": lambda *_: (-1,),
    "cast": lambda *_: (1,),
    "mul": lambda _, a, b: (b, a),
    "div": lambda y, _, b: (1 / b, -y / b),
    "fmod": lambda y, a, b: (1, (y - a) / b),
    "pow": lambda y, a, b: (
        T.Select(b == 0, _real(0), b * _library("pow")(a, b - 1)),
        T.Select(a == 0, _real(0), y * T.log(a)),
    ),
    "exp2": lambda y, _: (y * math.log(2),),
    "expm1": lambda y, _: (y + 1,),
    "log": lambda _, x: (1 / x,),
    "log1p": lambda _, x: (1 / (1 + x),),
    "sqrt": lambda y, _: (0.5 / y,),
    "tanh": lambda y, _: (1 - y * y,),
    "sigmoid": lambda y, _: (y * (1 - y),),
    "erf": lambda _, x: (T.exp2(x * x * -LOG2_E) * (2 / math.sqrt(math.pi)),),
    "sin": lambda _, x: (_cosine(x),),
    "cos": lambda _, x: (-_sine(x),),
    "atan": lambda _, x: (1 / (1 + x * x),),
    "abs": lambda _, x: (2 * _share(x, _real(0)) - 1,),
    "maximum": lambda _, a, b: (_share(a, b), _share(b, a)),
    "minimum": lambda _, a, b: (_share(b, a), _share(a, b)),
}

# Bounds on the operands' magnitudes -> a bound on an integer result's magnitude.
_BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("batch", "head", "query", "key"), lambda: MAX_LENGTH),
    **dict.fromkeys(("add", "sub"), operator.add),
    **dict.fromkeys(("neg", "abs", "cast", "maximum", "minimum", "where"), lambda *bounds: max(bounds)),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), lambda *bounds: 2 * max(bounds)),
    "mul": operator.mul,
    "fmod": min,
    "quotient": lambda dividend, _: dividend,
}


@dataclass(frozen=True)
class _Value:
    expr: Expr
    bound: float  # integers that provably fit are computed in 32 bits
    slope: Expr = None


class Evaluation:
    """A mod's result and derivative. A bad index or an integer divisor of 0 sets `out_of_bounds`."""

    def __init__(self, program: str, args: Any, inputs: Mapping[str, Expr]) -> None:
        self._args, self._inputs, self.out_of_bounds = args, inputs, 0
        values: list[_Value] = []
        for step in decode(program):
            values.append(self._evaluate(step, [values[number] for number in step.operands]))
        self.result, self.slope = values[-1].expr, _real(0) if values[-1].slope is None else values[-1].slope

    def _evaluate(self, step: Step, operands: list[_Value]) -> _Value:
        dtype, bound = getattr(torch, step.dtype), _bound(step, operands)
        held = "float32" if dtype.is_floating_point else "int32" if bound < 2**31 else "int64"
        exprs = [operand.expr for operand in operands]
        if len(set(step.operands)) < len(exprs):  # x == x would become true, and x - x 0
            exprs = list(map(settled, exprs))
        if step.op == "constant":
            result = _constant(step.value) if held == "float32" else tirx.const(step.value, "int64")
        elif step.op == "load":
            result = self._load(getattr(self._args, f"captured{step.value:d}"), exprs, held)
        elif not operands:
            result = self._inputs[step.op]
        else:
            if step.op != "cast" and exprs[-1].dtype != "float32":
                wide = "shift" in step.op or "int64" in (held, *(expr.dtype for expr in exprs))
                exprs = [T.cast(expr, "int64" if wide else "int32") for expr in exprs]
            divides = step.op in ("quotient", "fmod") and held != "float32"
            result = self._divide(step.op, *exprs) if divides else _FORMULAS[step.op](*exprs)

        if dtype == torch.bool and step.op not in COMPARISONS:
            result = _FORMULAS["ne"](result, T.cast(0, result.dtype))
        elif dtype.itemsize < 4 and dtype != torch.bool:
            result = settled(T.cast(result, step.dtype))
        result = settled(T.cast(result, held))
        return _Value(result, bound, _slope(step.op, result, operands) if held == "float32" else None)

    def _load(self, tensor: Buffer, indices: list[Expr], held: str) -> Expr:
        safe = []
        for index, size in zip(indices, tensor.shape, strict=False):
            index = settled(index + T.cast(index < 0, "int32") * size)
            within = settled(
                T.cast(T.cast(index, f"u{index.dtype}") < T.cast(size, f"u{index.dtype}"), "int32")
            )
            self.out_of_bounds = settled(self.out_of_bounds | (1 - within))
            safe.append(settled(T.cast(index, "int32") & -within))
        element = tensor[tuple(safe or [0])]
        return widened(element) if held == "float32" else element

    def _divide(self, op: str, dividend: Expr, divisor: Expr) -> Expr:
        """Integer division that cannot trap, as a CPU would on x / 0 and on INT_MIN / -1."""
        self.out_of_bounds = settled(self.out_of_bounds | T.cast(divisor == 0, "int32"))
        safe = settled(T.Select(T.Or(divisor == 0, divisor == -1), T.cast(1, divisor.dtype), divisor))
        if op == "fmod":
            return T.truncmod(dividend, safe)
        return T.Select(divisor == -1, -dividend, T.truncdiv(dividend, safe))


def _bound(step: Step, operands: list[_Value]) -> float:
    dtype = getattr(torch, step.dtype)
    if dtype.is_floating_point or dtype == torch.bool:
        return math.inf if dtype.is_floating_point else 1
    if step.op == "constant":
        return abs(step.value)
    bound = _BOUNDS[step.op](*(operand.bound for operand in operands)) if step.op in _BOUNDS else math.inf
    return min(bound, torch.iinfo(dtype).max) if dtype.itemsize >= 4 else 2**16


def _slope(op: str, result: Expr, operands: list[_Value]) -> Expr:
    """A step's derivative. It is None if the score has no effect, as 0 times an infinity would be NaN."""
    slopes = [operand.slope for operand in operands]
    if op == "score":
        return _real(1)
    if all(slope is None for slope in slopes) or op not in (*_DERIVATIVES, "where"):
        return None
    if op == "where":
        return settled(_FORMULAS[op](operands[0].expr, *(_real(0) if s is None else s for s in slopes[1:])))
    factors = _DERIVATIVES[op](result, *(operand.expr for operand in operands))
    return settled(sum(f * slope for f, slope in zip(factors, slopes, strict=True) if slope is not None))
