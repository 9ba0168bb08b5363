"""Emits the TileLang code of a traced mod for one score, and of its derivatives.

Each step is stored in a variable, which hides it from TileLang's simplifier: that one ignores NaN.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import tilelang.language as T
import torch
from tvm import tirx

from attention.mods.program import COMPARISONS, Step, decode
from attention.options import MAX_LENGTH
from attention.problem import captured_name
from fused_softmax.blocks.scores import LOG2_E
from fused_softmax.runtime.language.storage import widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


def _real(value: float, dtype: str = "float32") -> Expr:
    return tirx.const(value, dtype)


def _is_real(x: Expr) -> bool:
    return "float" in x.dtype


def _constant(value: float, dtype: str = "float32") -> Expr:
    """A float constant, passed as its bits because TileLang prints too few digits."""
    word = dtype.replace("float", "int")
    bits = torch.tensor(value, dtype=torch.float64).to(getattr(torch, dtype)).view(getattr(torch, word))
    return T.reinterpret(settled(tirx.const(bits.item(), word)), dtype)


def _exp2(x: Expr) -> Expr:
    if x.dtype == "float64":
        return _library("exp2")(x)
    return T.Select(x > 128, _real(math.inf), T.exp2(x))  # the CPU's exp2 never returns inf


def _library(name: str) -> Callable[..., Expr]:
    """A function of the C maths library. TileLang would expand some into less accurate formulas."""
    return lambda *operands: T.call_pure_extern(
        operands[0].dtype, name + "f" * (operands[0].dtype == "float32"), *operands
    )


def _sine(x: Expr, phase: float = 0) -> Expr:
    """sin(x + pi * phase), accurate up to 1e8. The libraries' sinf needs a table, which would spill."""
    angle = settled(T.cast(x, "float64") * _constant(1 / math.pi, "float64") + phase)
    whole, even = (settled(T.call_pure_extern("float64", "rint", each)) for each in (angle, angle / 2))
    rest = settled(T.cast(angle - whole, x.dtype) * _constant(math.pi, x.dtype))
    series = _real(1, x.dtype)
    for order in range(13 if x.dtype == "float32" else 21, 1, -2):
        series = settled(1 - rest * rest * series * _constant(1 / (order * (order - 1)), x.dtype))
    return T.Select(whole == 2 * even, rest * series, -rest * series)


def _cosine(x: Expr) -> Expr:
    return _sine(x, 0.5)


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def extreme(a: Expr, b: Expr) -> Expr:
        chosen = settled(T.Select(beats(a, b), a, b))
        return T.Select(T.isnan(a), a, chosen) if _is_real(a) else chosen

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
    "pow": lambda a, b: (_library("pow") if _is_real(a) else _integer_power)(a, b),
    "exp2": _exp2,
    "tanh": lambda x: T.tanh(x) if x.dtype == "float32" else _library("tanh")(x),
    "sigmoid": lambda x: 1 / (1 + _exp2(x * _constant(-LOG2_E, x.dtype))),
    "abs": lambda x: T.Select(x < 0, -x, x),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "floor": lambda x: _library("floor")(x) if _is_real(x) else x,
    "round": lambda x: _library("rint")(x) if _is_real(x) else x,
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
    slopes: dict[int, Expr] = field(default_factory=dict)  # derivatives, by the number of the input's step


class Evaluation:
    """A mod's result. A bad index or an integer divisor of 0 sets `out_of_bounds`.

    Given `learned`, which numbers some captured tensors or none, it also finds the derivatives: `slope` with
    respect to the score, and `load_slopes`, an element and a slope for each load from those tensors.
    """

    def __init__(
        self, program: str, args: Any, inputs: Mapping[str, Expr], learned: Collection[int] | None = None
    ) -> None:
        self._args, self._inputs, self.out_of_bounds = args, inputs, 0
        self._firsts, first = {}, 0  # where each learned tensor starts, with all of them end to end
        for number in learned or ():
            self._firsts[number], first = first, first + math.prod(self._captured(number).shape)
        values: list[_Value] = []
        elements: dict[int, Expr] = {}
        for number, step in enumerate(decode(program)):
            value = self._evaluate(step, [values[each] for each in step.operands])
            if is_learned := step.op == "load" and step.value in self._firsts:
                elements[number] = self._firsts[int(step.value)] + self._element
            if is_learned or (step.op == "score" and learned is not None):
                value.slopes[number] = _real(1)
            values.append(value)
        self.result, slopes = values[-1].expr, values[-1].slopes
        self.slope = slopes.get(0, _real(0))
        self.load_slopes = {number: (at, slopes.get(number, _real(0))) for number, at in elements.items()}

    def _captured(self, number: float) -> Buffer:
        return getattr(self._args, captured_name(int(number)))

    def _evaluate(self, step: Step, operands: list[_Value]) -> _Value:
        dtype, bound = getattr(torch, step.dtype), _bound(step, operands)
        is_real = dtype.is_floating_point
        held = step.dtype if is_real else "int32" if bound < 2**31 else "int64"
        exprs = [operand.expr for operand in operands]
        if len(set(step.operands)) < len(exprs):  # x == x would become true, and x - x 0
            exprs = list(map(settled, exprs))
        if step.op == "constant":
            result = _constant(step.value, held) if is_real else tirx.const(step.value, "int64")
        elif step.op == "load":
            result = self._load(self._captured(step.value), exprs, held)
        elif not operands:
            result = self._inputs[step.op]
        else:
            if step.op != "cast" and not _is_real(exprs[-1]):
                wide = "shift" in step.op or "int64" in (held, *(expr.dtype for expr in exprs))
                exprs = [T.cast(expr, "int64" if wide else "int32") for expr in exprs]
            divides = step.op in ("quotient", "fmod") and not is_real
            result = self._divide(step.op, *exprs) if divides else _FORMULAS[step.op](*exprs)
            if is_real and step.op in ("mul", "div", "sigmoid", "sin", "cos"):  # a product ends each of these
                result = unfused(result, self._args)

        if dtype == torch.bool and step.op not in COMPARISONS:
            result = _FORMULAS["ne"](result, T.cast(0, result.dtype))
        elif dtype.itemsize < 4 and dtype != torch.bool:
            result = settled(T.cast(result, step.dtype))
        result = settled(T.cast(result, held))
        return _Value(result, bound, _slopes(step.op, result, operands) if is_real else {})

    def _load(self, tensor: Buffer, indices: list[Expr], held: str) -> Expr:
        safe, self._element = [], 0  # the last load's index in the flattened tensor
        for index, size in zip(indices, tensor.shape, strict=False):
            index = settled(index + T.cast(index < 0, "int32") * size)
            within = settled(
                T.cast(T.cast(index, f"u{index.dtype}") < T.cast(size, f"u{index.dtype}"), "int32")
            )
            self.out_of_bounds = settled(self.out_of_bounds | (1 - within))
            safe.append(settled(T.cast(index, "int32") & -within))
            self._element = self._element * size + safe[-1]
        element = tensor[tuple(safe or [0])]
        return widened(element, held) if "float" in held else element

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


def _bound(step: Step, operands: list[_Value]) -> float:
    dtype = getattr(torch, step.dtype)
    if dtype.is_floating_point or dtype == torch.bool:
        return math.inf if dtype.is_floating_point else 1
    if step.op == "constant":
        return abs(step.value)
    bound = _BOUNDS[step.op](*(operand.bound for operand in operands)) if step.op in _BOUNDS else math.inf
    return min(bound, torch.iinfo(dtype).max) if dtype.itemsize >= 4 else 2**16


def _slopes(op: str, result: Expr, operands: list[_Value]) -> dict[int, Expr]:
    """A step's derivatives, in float32. An input with no effect has none, as 0 times infinity is NaN."""
    inputs = sorted({number for operand in operands for number in operand.slopes})
    if not inputs or op not in (*_DERIVATIVES, "where"):
        return {}
    if op == "where":
        condition, *branches = operands
        return {
            n: settled(_FORMULAS[op](condition.expr, *(x.slopes.get(n, _real(0)) for x in branches)))
            for n in inputs
        }
    factors = _DERIVATIVES[op](
        *(T.cast(x, "float32") for x in (result, *(operand.expr for operand in operands)))
    )
    pairs = list(zip(factors, (operand.slopes for operand in operands), strict=True))
    return {n: settled(sum(factor * slopes[n] for factor, slopes in pairs if n in slopes)) for n in inputs}
