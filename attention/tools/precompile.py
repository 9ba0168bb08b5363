"""Attention's calls for `python -m fused_softmax compile`."""

from itertools import product
from typing import Any

import torch

from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache

_TOKENS = 256  # too many for the decode program
_DECODED = (1, 16, 32, 64)  # the queries of a KV head, which choose the decode program's tile


def usual_calls(
    dtype: torch.dtype,
    dim: int,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: bool = False,
    paged: bool = False,
) -> None:
    """Makes the calls of a model with these options, in training and in inference.

    Without `causal`, both kinds of call are made, because a tuning table may give each its own kernel.
    """
    x = torch.zeros(1, _TOKENS, 1, dim, dtype=dtype, requires_grad=True)
    for is_causal, window_size in product({causal, True}, {tuple(window), (-1, -1)}):
        options: dict[str, Any] = dict(causal=is_causal, window_size=window_size, softcap=softcap)
        options["learnable_sink"] = torch.zeros(1, dtype=dtype) if sinks else None
        _training(x, options)
        _inference(x.detach(), options, paged)


def _training(x: torch.Tensor, options: dict[str, Any]) -> None:
    flash_attn_func(x, x, x, **options).sum().backward()
    for edges in _edges():
        flash_attn_varlen_func(x[0], x[0], x[0], edges, edges, _TOKENS, _TOKENS, **options).sum().backward()


def _inference(x: torch.Tensor, options: dict[str, Any], paged: bool) -> None:
    cache = torch.zeros_like(x)
    lengths = torch.zeros(1, dtype=torch.int32)
    tables = [None, lengths[None]] if paged else [None]
    for queries in (*_DECODED, _TOKENS):
        new = x[:, :queries]
        flash_attn_func(new, cache, cache, **options)
        for table, splits in product(tables, (1, 2)):
            serving: dict[str, Any] = dict(cache_seqlens=lengths, block_table=table, num_splits=splits)
            flash_attn_with_kvcache(new, cache, cache, new, new, **serving, **options)
    if not paged:
        return
    for edges in _edges():
        table = edges.new_zeros(len(edges) - 1, 1)
        flash_attn_varlen_func(
            x[0], cache, cache, edges, edges, _TOKENS, _TOKENS, block_table=table, **options
        )
    for edges, splits in product(_edges(), (1, 2)):
        _step(x[0], torch.zeros_like(x).repeat(2, 8, 1, 1), edges, options | {"num_splits": splits})


def _step(x: torch.Tensor, pages: torch.Tensor, edges: torch.Tensor, options: dict[str, Any]) -> None:
    """Attends to a mixed batch as vLLM and as SGLang do, with and without an append."""
    lengths = edges.new_zeros(len(edges) - 1)
    options = options | {"block_table": torch.arange(len(lengths), dtype=torch.int32)[:, None]}
    flash_attn_varlen_func(x, pages, pages, edges, seqused_k=lengths, **options)
    ragged: dict[str, Any] = dict(cache_seqlens=lengths, cu_seqlens_q=edges, cu_seqlens_k_new=edges)
    flash_attn_with_kvcache(x, pages, pages, x, x, **ragged, **options)


def _edges() -> list[torch.Tensor]:
    """Returns the `cu_seqlens` of one sequence, and of several, which a GPU may sort."""
    return [torch.arange(0, _TOKENS + 1, step, dtype=torch.int32) for step in (_TOKENS, _TOKENS // 2)]
