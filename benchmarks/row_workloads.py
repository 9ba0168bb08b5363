"""Softmax, cross-entropy, reductions and scans, beside eager PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_softmax
from benchmarks.workload import Workload, gradient
from fused_softmax.reference import PYTORCH
from fused_softmax.specs import REDUCTIONS

_BACKWARD = " and backward"
_DIFFERENTIABLE = ("softmax", "log_softmax", "masked softmax", "logsumexp", "cross_entropy")
NAMES = (
    *(op + suffix for op in _DIFFERENTIABLE for suffix in ("", _BACKWARD)),
    *(op for op in REDUCTIONS if op not in _DIFFERENTIABLE),
    *("cumsum", "cumprod"),
)


def shapes(device: torch.device) -> list[tuple[int, ...]]:
    """Dimension 1 is reduced: a megabyte, usual rows, two vocabularies, few wide rows, and not the last."""
    many = 16 if device.type == "cuda" else 1
    batches = [(4096, 1024), (64, 50257), (32, 128256), (2, 2**21), (4, 256, 4096)]
    return [(256, 1024), *((batch * many, *rest) for batch, *rest in batches)]


def rows(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Workload:
    op = name.removesuffix(_BACKWARD)
    x = torch.randn(shape, dtype=dtype, device=device)
    x = x.sign() if op.endswith("prod") else x  # other products vanish, through slow denormals
    ours, pytorch = _sides(op, x)
    if name != op:
        dout = torch.randn_like(pytorch(x))
        ours, pytorch = (partial(gradient, side, dout) for side in (ours, pytorch))
    return Workload(name, partial(ours, x), partial(pytorch, x), lambda: pytorch(x.double()))


def _sides(op: str, x: Tensor) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    if op == "cross_entropy":  # not the mean, whose gradient underflows in float16
        target = torch.randint_like(x[:, 0], x.shape[1], dtype=torch.int64)
        options: dict[str, Any] = {"target": target, "reduction": "none"}
        return partial(fused_softmax.cross_entropy, **options), partial(F.cross_entropy, **options)
    if op == "masked softmax":
        seen = torch.rand_like(x[:1]) < 0.9
        hidden = ~seen
        return (
            lambda x: fused_softmax.softmax(x, 1, scale=0.125, mask=seen),
            lambda x: torch.softmax((x * 0.125).masked_fill_(hidden, -torch.inf), 1),
        )
    pytorch = PYTORCH[op]
    if op in REDUCTIONS:
        return lambda x: fused_softmax.reduce(x, op, 1), lambda x: pytorch(x, 1)
    if op.startswith("cum"):
        return lambda x: fused_softmax.scan(x, op.removeprefix("cum"), 1), lambda x: pytorch(x, 1)
    return lambda x: getattr(fused_softmax, op)(x, 1), lambda x: pytorch(x, 1)
