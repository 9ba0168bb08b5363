"""ATen operations that are written in terms of others, and so need no formula or derivative of their own."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def where(condition: Tensor, yes: Any, no: Any) -> Tensor:
    """Rewrites run where PyTorch no longer asks the symbol, and would make a tensor of each number."""
    return condition.__torch_function__(torch.where, (), (condition, yes, no))


def _fmod(a: Any, b: Any) -> Tensor:
    return torch.fmod(a if isinstance(a, Tensor) else torch.zeros_like(b) + a, b)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _wraps(rest: Tensor, divisor: Any) -> Tensor:
    """Whether division that truncates has rounded up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(a: Any, b: Any) -> Tensor:
    rest = _fmod(a, b)
    return where(_wraps(rest, b), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Tensor:
    rest = _fmod(a, b)
    if rest.is_floating_point():
        whole = torch.div(a - rest, b).round()
    else:
        whole = torch.div(a, b, rounding_mode="trunc")
    return whole - _wraps(rest, b).to(whole.dtype)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + where(a == b, 0.0, -(a - b).abs()).exp().log1p()


def _nan_to_num(x: Tensor, *replacements: float | None) -> Tensor:
    largest = torch.finfo(x.dtype if x.is_floating_point() else torch.float32).max
    result = x
    cases = ((x.isnan(), 0.0), (x == math.inf, largest), (x == -math.inf, -largest))
    for (applies, default), given in zip(cases, (*replacements, None, None, None), strict=False):
        result = where(applies, default if given is None else given, result)
    return result if x.is_floating_point() else x


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: where(x <= low, low, where(x >= high, high, x)),
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "masked_fill": lambda x, mask, value: where(mask, value, x).to(x.dtype),
    "sign": lambda x: (x > 0).to(torch.promote_types(x.dtype, torch.int8)) - (x < 0).int(),
    "rsub": lambda a, b, alpha=1: -(a * alpha) + b,
    "reciprocal": lambda x: torch.div(1, x),
    "rsqrt": lambda x: torch.div(1, x.sqrt()),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "fmax": lambda a, b: where((a >= b) | b.isnan(), a, b),
    "fmin": lambda a, b: where((a <= b) | b.isnan(), a, b),
    "nan_to_num": _nan_to_num,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: where(x < 0, x.ceil(), x.floor()),
    "exp": lambda x: (x * math.log2(math.e)).exp2(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "silu": lambda x: x * x.sigmoid(),
    "elu": lambda x, alpha=1, scale=1, inner=1: scale * where(x > 0, x, alpha * (x * inner).expm1()),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-F.softplus(-x), x),
    "logaddexp": _logaddexp,
    "xlogy": lambda x, y: where((x == 0) & (y == y), 0.0, x * y.log()),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else x ^ -1,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: a.bool() & b.bool(),
    "logical_or": lambda a, b: a.bool() | b.bool(),
    "logical_xor": lambda a, b: a.bool() ^ b.bool(),
}
