"""flash-attn 2's function for serving. docs/serving.md has the meaning of each argument."""

from typing import Any

import torch
from torch import Tensor

from attention import checks, ops
from attention.autograd import without_gradient
from attention.options import Options, Window, autocast, with_options
from attention.problem import UNBOUNDED, Problem, Rotary, key_capacity

_MOST_SPLITS = 256
_NO_GRADIENT = "flash_attn_with_kvcache has no backward: train with flash_attn_func"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Writes k and v into the cache after its `cache_seqlens` tokens, and attends to the result."""
    checks.check_heads("k_cache", k_cache, k_cache)
    q = autocast(q, k_cache.dtype)
    checks.check_heads("q", q, q)
    checks.check_keys(("k_cache", "v_cache"), k_cache, v_cache, q)
    problem = Problem(
        q,
        k_cache,
        v_cache,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
    )
    if k is not None and v is not None and cache_seqlens is not None:
        k, v = autocast(k, k_cache.dtype), autocast(v, k_cache.dtype)
        _check_new_tokens(k, v, problem)
        problem = problem._replace(appended=k.shape[1])
    elif k is not None or v is not None:
        raise ValueError("to append, pass all of k, v and cache_seqlens")
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, learnable_sink, attn_mask)
    problem = with_options(_with_lengths(problem, cache_seqlens), options)
    is_banded = problem.left != UNBOUNDED or problem.right != UNBOUNDED
    rotary = Rotary(rotary_cos, rotary_sin, bool(rotary_interleaved), bool(is_banded))
    _check_rotary(rotary, q, k)
    num_splits = checks.check_count("num_splits", num_splits, _MOST_SPLITS)

    with torch.no_grad():
        if k is not None:
            rotated_q = ops.append(k, v, *rotary, *problem)
            problem = problem if rotary_cos is None else problem._replace(q=rotated_q)
        results = ops.cached_attention(num_splits, *problem)
    out, lse = without_gradient(results, (q, k, v, k_cache, v_cache, learnable_sink, attn_mask), _NO_GRADIENT)
    return (out, lse) if return_softmax_lse or return_lse else out


def _with_lengths(problem: Problem, cache_seqlens: int | Tensor | None) -> Problem:
    q, table = problem.q, problem.block_table
    if table is not None:
        checks.check_block_table(table, problem.k, q)
    name, slots = ("k_cache", problem.k.shape[0]) if table is None else ("block_table", table.shape[0])
    if slots < (q.shape[0] if problem.cache_batch_idx is None else min(q.shape[0], 1)):
        raise ValueError(f"{name} holds {slots} sequences, but q has {q.shape[0]}: enlarge it")

    capacity = key_capacity(problem.k, table)
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        length = checks.check_count("cache_seqlens", cache_seqlens)
        if length + problem.appended > capacity:
            raise ValueError(
                f"cache_seqlens is {length} and {problem.appended} are appended: the cache holds {capacity}"
            )
        cache_seqlens = torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)
    for name, tensor in (
        ("cache_seqlens", cache_seqlens),
        ("cache_batch_idx", problem.cache_batch_idx),
        ("cache_leftpad", problem.cache_leftpad),
    ):
        if tensor is not None:
            checks.check_indices(name, tensor, q)
            checks.check_batch(name, tensor.shape[0], q.shape[0])
    return problem._replace(cache_seqlens=cache_seqlens, max_seqlen_q=q.shape[1], max_seqlen_k=capacity)


def _check_new_tokens(k: Tensor, v: Tensor, problem: Problem) -> None:
    checks.check_keys(("k", "v"), k, v, problem.q)
    checks.check_batch("k", k.shape[0], problem.q.shape[0])
    if v.shape[2:] != problem.v.shape[2:]:
        raise ValueError(
            f"v must have the cache's (heads, dim) {tuple(problem.v.shape[2:])}, not {tuple(v.shape[2:])}"
        )


def _check_rotary(rotary: Rotary, q: Tensor, k: Tensor | None) -> None:
    cos, sin = rotary.cos, rotary.sin
    if cos is None and sin is None:
        return
    if cos is None or sin is None or k is None:
        raise ValueError("to rotate, pass all of rotary_cos, rotary_sin, and the new k and v")
    checks.check_companion("rotary_cos", cos, q, checks.DTYPES)
    checks.check_companion("rotary_sin", sin, q, checks.DTYPES)
    if cos.dim() != 2 or cos.numel() == 0 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(f"rotary_cos must be (positions, 1 to {q.shape[3] // 2}), not {tuple(cos.shape)}")
    if sin.shape != cos.shape:
        raise ValueError(
            f"rotary_sin must have rotary_cos's shape {tuple(cos.shape)}, not {tuple(sin.shape)}"
        )
