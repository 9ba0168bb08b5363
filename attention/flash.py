"""flash-attn 2's interface."""

from collections.abc import Sequence
from typing import Any

import torch

from attention import ops
from attention.checks import check_heads, check_number, check_window


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    *,
    return_lse: bool = False,
) -> Any:
    """softmax(q k^T * softmax_scale) v on (batch, seq, heads, dim) tensors."""
    if dropout_p != 0:
        raise NotImplementedError("dropout is not supported: pass dropout_p=0")
    check_heads(q, k, v)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else check_number("softmax_scale", softmax_scale)
    out, lse = ops.attention(q, k, v, scale, *check_window(window_size, causal))
    return (out, lse) if return_lse else out
