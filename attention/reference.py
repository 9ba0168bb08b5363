"""Attention as its formula, in plain PyTorch. It takes quadratic memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The (out, lse) of `flash_attn_func`, with the options of `weights_and_lse`."""
    weights, lse = weights_and_lse(q, k, **options)
    v = v.to(weights.dtype).repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), lse


def statistics(
    q: Tensor, k: Tensor, *, learnable_sink: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `attention_statistics`, with the options of `scores_of`."""
    scores = torch.nn.functional.pad(scores_of(q, k, **options), (0, 1), value=-torch.inf)
    weights, lse = weights_and_lse(q, k, learnable_sink=learnable_sink, **options)
    return scores.amax(-1), lse, torch.special.entr(weights).sum(-1), weights.sum(-2)


def weights_and_lse(
    q: Tensor,
    k: Tensor,
    *,
    learnable_sink: Tensor | None = None,
    dropout_p: float = 0.0,
    survivors: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The weights and the LSE, with the options of `scores_of`. Dropout keeps the given `survivors`."""
    scores = scores_of(q, k, **options)
    # The sink is one more key, whose value is 0.
    sink = scores.new_full((1,), -torch.inf) if learnable_sink is None else learnable_sink.to(scores.dtype)
    if sink.dim() == 1:
        sink = sink[:, None]
    scores = torch.cat([scores, sink.expand(scores.shape[:3])[..., None]], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., :-1].masked_fill(empty, 0)
    if survivors is not None:
        weights = weights * survivors / (1 - dropout_p)
    return weights, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def scores_of(
    q: Tensor,
    k: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The scores of `flash_attn_func`, (batch, heads, queries, keys) in `dtype`. A masked one is -inf."""
    group = q.shape[2] // k.shape[2]
    q, k = q.to(dtype), k.to(dtype).repeat_interleave(group, 2)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    queries, keys = scores.shape[-2:]
    ahead = ahead_of_diagonal(queries, keys, keys, q.device)
    sides = (window_size[0], 0 if causal else window_size[1])
    keeps = in_band(ahead, *(queries + keys if side < 0 else side for side in sides))
    if attention_chunk:
        columns = torch.arange(keys, device=q.device)
        keeps = keeps & (columns // attention_chunk == (columns - ahead) // attention_chunk)

    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    places = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    if score_mod is not None:
        scores = torch.as_tensor(score_mod(scores.clone(), *places)).to(scores).expand(scores.shape)
    if mask_mod is not None:
        keeps = keeps & mask_mod(*places)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(dtype)[..., None, None] * ahead.abs()
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, keeps = scores + attn_mask.to(dtype), keeps & (attn_mask != -torch.inf)
    elif attn_mask is not None:
        keeps = keeps & attn_mask
    return scores.masked_fill(~keeps, -torch.inf)


def key_scores(
    q: Tensor, k: Tensor, weights: Tensor, softmax_scale: float = 1.0, dtype: torch.dtype = torch.float64
) -> Tensor:
    """The indexer's scores, (batch, queries, keys), computed in `dtype`."""
    products = torch.einsum("bqhd,bkd->bqhk", q.to(dtype), k.to(dtype))
    return (weights.to(dtype)[:, :, None] @ (products * softmax_scale).relu())[:, :, 0]


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    softmax_scale: float = 1.0,
    causal: bool = False,
    key_scales: Tensor | None = None,
) -> Tensor:
    """The indices of `select_keys`, for finite inputs, from a stable sort of float64 scores."""
    scores = key_scores(q, k, weights, softmax_scale)
    if key_scales is not None:
        scores = scores * key_scales[:, None]
    queries, keys = scores.shape[1:]
    if causal:
        scores = scores.masked_fill(ahead_of_diagonal(queries, keys, keys, q.device) > 0, -torch.inf)
    scores = torch.nn.functional.pad(scores, (0, count), value=-torch.inf)
    best, indices = (x[..., :count] for x in scores.sort(descending=True, stable=True))
    indices = indices.masked_fill(best == -torch.inf, keys).sort().values
    return indices.masked_fill(indices == keys, -1).int()[:, :, None]


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *, block_size: int = 1, **options: Any
) -> tuple[Tensor, Tensor]:
    """The (out, lse) of `sparse_attention`: `attention` under the mask that keeps the named keys."""
    blocks = torch.arange(k.shape[1], device=k.device) // block_size
    keeps = (indices[..., None] == blocks).any(3).transpose(1, 2)
    return attention(q, k, v, attn_mask=keeps.repeat_interleave(q.shape[2] // keeps.shape[1], 1), **options)


def ahead_of_diagonal(queries: int, keys: int, length: int | Tensor, device: torch.device) -> Tensor:
    """How far each key is past each query's diagonal, which ends at the last of `length` keys."""
    return torch.arange(keys, device=device) - (torch.arange(-queries, 0, device=device)[:, None] + length)


def in_band(ahead: Tensor, left: int, right: int) -> Tensor:
    return (ahead >= -left) & (ahead <= right)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """The rotary embedding of a (batch, seq, heads, dim) tensor at (batch, seq) `positions`, in float64."""
    pairs, x = cos.shape[1], x.to(torch.float64, copy=True)
    a, b = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (
        torch.complex(x[..., a], x[..., b]) * torch.complex(cos.double(), sin.double())[positions][:, :, None]
    )
    x[..., a], x[..., b] = turned.real, turned.imag
    return x
