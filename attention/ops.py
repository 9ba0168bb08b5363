"""The attention kernels as PyTorch custom ops."""

from typing import Any, NoReturn

import torch

from attention import launch
from attention.problem import Problem

torch.library.define(
    "fused_softmax::attention",
    "(Tensor q, Tensor k, Tensor v, float scale, SymInt left, SymInt right) -> (Tensor, Tensor)",
)
attention = torch.ops.fused_softmax.attention.default


@torch.library.impl("fused_softmax::attention", "default")
def _attention(*fields: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return launch.forward(Problem(*fields))


@torch.library.register_fake(attention)
def _(q: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    batch, queries, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, queries), dtype=torch.float32)


def _no_gradient(context: Any, *grads: torch.Tensor) -> NoReturn:
    raise NotImplementedError("flash_attn_func has no backward: train with scaled_dot_product_attention")


torch.library.register_autograd(attention, _no_gradient)
