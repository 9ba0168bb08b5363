"""Attention's calls for `python -m fused_softmax compile`."""

import torch

from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache

_TOKENS = 64  # too many for the decode program


def usual_calls(dtype: torch.dtype, dim: int) -> None:
    x = torch.zeros(1, _TOKENS, 1, dim, dtype=dtype, requires_grad=True)
    edges, cache = torch.tensor([0, _TOKENS], dtype=torch.int32), torch.zeros_like(x)
    for causal in (False, True):  # a tuning table may give each its own kernel
        flash_attn_func(x, x, x, causal=causal).sum().backward()
        flash_attn_varlen_func(
            x[0], x[0], x[0], edges, edges, _TOKENS, _TOKENS, causal=causal
        ).sum().backward()
    flash_attn_func(cache[:, :1], cache, cache)
    for new, splits in ((x, 0), (x[:, :1], 2)):
        flash_attn_with_kvcache(new, cache, cache, new, new, cache_seqlens=0, causal=True, num_splits=splits)
