"""Attention as its formula, in plain PyTorch. It takes quadratic memory."""

from collections.abc import Sequence

import torch


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    dtype: torch.dtype = torch.float64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (out, lse) of `flash_attn_func`, computed in `dtype`."""
    group = q.shape[2] // k.shape[2]
    q, k, v = q.to(dtype), k.to(dtype).repeat_interleave(group, 2), v.to(dtype).repeat_interleave(group, 2)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale

    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    keeps = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    scores = scores.masked_fill(~keeps, -torch.inf)

    weights = scores.softmax(-1).masked_fill(~keeps, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), scores.logsumexp(-1)
