"""The TileLang expression of each elementwise primitive."""

import math
import operator
from collections.abc import Callable

import tilelang.language as T
import torch
from tvm import tirx

from fused_softmax.blocks.scores import LOG2_E
from fused_softmax.runtime.language.tracing import Expr, settled

# The last term of the sine's Taylor series that matters within a quarter turn of 0.
_SINE_ORDERS = {"float32": 13, "float64": 21}


def real(value: float, dtype: str = "float32") -> Expr:
    return tirx.const(value, dtype)


def is_real(x: Expr) -> bool:
    return "float" in x.dtype


def constant(value: float, dtype: str = "float32") -> Expr:
    """A float constant, passed as its bits because TileLang prints too few digits."""
    word = dtype.replace("float", "int")
    bits = torch.tensor(value, dtype=torch.float64).to(getattr(torch, dtype)).view(getattr(torch, word))
    return T.reinterpret(settled(tirx.const(bits.item(), word)), dtype)


def _exp2(x: Expr) -> Expr:
    if x.dtype == "float64":
        return _library("exp2")(x)
    return T.Select(x > 128, real(math.inf), T.exp2(x))  # the CPU's exp2 never returns inf


def _exp(x: Expr) -> Expr:
    """In float64, the parentheses bypass the CPU's own `exp`, a macro that is only for softmaxes."""
    return T.call_pure_extern(x.dtype, "expf" if x.dtype == "float32" else "(exp)", x)


def _library(name: str) -> Callable[..., Expr]:
    """A function of the C maths library. TileLang would expand some into less accurate formulas."""

    def call(*operands: Expr) -> Expr:
        dtype = operands[0].dtype
        return T.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *operands)

    return call


def _sine(x: Expr, phase: float = 0) -> Expr:
    """sin(x + pi * phase), accurate up to 1e8. The libraries' sinf needs a table, which would spill."""
    angle = settled(T.cast(x, "float64") * constant(1 / math.pi, "float64") + phase)
    whole, even = (settled(T.call_pure_extern("float64", "rint", each)) for each in (angle, angle / 2))
    rest = settled(T.cast(angle - whole, x.dtype) * constant(math.pi, x.dtype))
    series = real(1, x.dtype)
    for order in range(_SINE_ORDERS[str(x.dtype)], 1, -2):
        series = settled(1 - rest * rest * series * constant(1 / (order * (order - 1)), x.dtype))
    return T.Select(whole == 2 * even, rest * series, -rest * series)


def _cosine(x: Expr) -> Expr:
    return _sine(x, 0.5)


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def extreme(a: Expr, b: Expr) -> Expr:
        chosen = settled(T.Select(beats(a, b), a, b))
        return T.Select(T.isnan(a), a, chosen) if is_real(a) else chosen

    return extreme


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    power = settled(T.cast(T.Select(exponent < 0, T.cast(base * base == 1, "int32"), 1), base.dtype))
    square = base
    for bit in range(6):  # from 64 on, all but the powers of 0, 1 and -1 overflow
        power = settled(T.Select(exponent & (1 << bit) != 0, power * square, power))
        square = settled(square * square)
    return T.Select(T.And(base == 0, exponent > 0), base, power)


# The operands -> the result
FORMULAS: dict[str, Callable[..., Expr]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq", "lt", "le", "gt", "ge")},
    **{op: _library(op) for op in ("expm1", "log", "log1p", "sqrt", "erf", "atan", "fmod")},
    "sin": _sine,
    "cos": _cosine,
    "ne": lambda a, b: 1 - T.cast(a == b, "int32"),
    "div": operator.truediv,
    "pow": lambda a, b: (_library("pow") if is_real(a) else _integer_power)(a, b),
    "exp": _exp,
    "exp2": _exp2,
    "tanh": lambda x: T.tanh(x) if x.dtype == "float32" else _library("tanh")(x),
    "sigmoid": lambda x: 1 / (1 + _exp2(x * constant(-LOG2_E, x.dtype))),
    "abs": lambda x: T.Select(x < 0, -x, x),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "floor": lambda x: _library("floor")(x) if is_real(x) else x,
    "round": lambda x: _library("rint")(x) if is_real(x) else x,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": lambda x, bits: T.Select(bits >> 6 == 0, x << (bits & 63), x - x),
    "bitwise_right_shift": lambda x, bits: x >> T.Select(bits >> 6 == 0, bits, T.cast(63, bits.dtype)),
    "where": lambda condition, yes, no: T.Select(condition != 0, yes, no),
    "cast": lambda x: x,
    "detach": lambda x: x,
}
