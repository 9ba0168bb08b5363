"""flash-attn 2's function for serving. docs/serving.md has the meaning of each argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks, repeats
from attention.api.options import Options, Window, autocast, with_options
from attention.autograd import without_gradient
from attention.plan import decode
from attention.plan.append import Appender
from attention.problem import Problem, Rotary, is_banded, key_capacity
from fused_softmax.checks import check_tensor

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
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, learnable_sink, attn_mask)
    given = Problem(
        *(q, k_cache, v_cache, attn_mask, learnable_sink, alibi_slopes),
        cache_seqlens=_as_tensor(cache_seqlens, q),
        cache_leftpad=cache_leftpad,
        cache_batch_idx=cache_batch_idx,
        block_table=block_table,
    )
    length = None if isinstance(cache_seqlens, Tensor) else cache_seqlens
    settings = ("kvcache", options[:4], length, rotary_interleaved, num_splits)
    key, repeat = repeats.look_up(given, settings, (k, v, rotary_cos, rotary_sin))
    if repeat is None:
        problem, k, v = _checked(given, k, v, length, options)
        rotary = _rotary(problem, rotary_cos, rotary_sin, rotary_interleaved)
        _check_rotary(rotary, problem.q, k)
        num_splits = checks.check_count("num_splits", num_splits, _MOST_SPLITS)
        if not repeats.can_remember(key, given, problem):
            out, lse = _through_ops(problem, k, v, rotary, num_splits)
            return (out, lse) if return_softmax_lse or return_lse else out
        append = None if k is None else Appender(problem, k, rotary)
        repeat = repeats.remember(key, repeats.Repeat(problem, decode.prepare(problem, num_splits), append))

    problem = repeat.problem(given)
    if k is not None:
        rotated_q = repeat.append(problem, k, v, _rotary(problem, rotary_cos, rotary_sin, rotary_interleaved))
        problem = problem if rotary_cos is None else problem._replace(q=rotated_q)
    out, lse = repeat.attend(problem)
    return (out, lse) if return_softmax_lse or return_lse else out


def _as_tensor(cache_seqlens: Any, q: Tensor) -> Any:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    check_tensor("q", q)
    length = checks.check_count("cache_seqlens", cache_seqlens)
    return q.new_full(q.shape[:1], length, dtype=torch.int32)


def _checked(
    given: Problem, k: Tensor | None, v: Tensor | None, length: int | None, options: Options
) -> tuple[Problem, Tensor | None, Tensor | None]:
    checks.check_heads("k_cache", given.k, given.k)
    q = autocast(given.q, given.k.dtype)
    checks.check_heads("q", q, q)
    checks.check_keys(("k_cache", "v_cache"), given.k, given.v, q)
    problem = given._replace(q=q)
    if k is not None and v is not None and given.cache_seqlens is not None:
        k, v = autocast(k, q.dtype), autocast(v, q.dtype)
        _check_new_tokens(k, v, problem)
        problem = problem._replace(appended=k.shape[1])
    elif k is not None or v is not None:
        raise ValueError("to append, pass all of k, v and cache_seqlens")
    return with_options(_with_lengths(problem, length), options), k, v


def _rotary(problem: Problem, cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Rotary:
    return Rotary(cos, sin, bool(interleaved), bool(is_banded(problem)))


def _through_ops(
    problem: Problem, k: Tensor | None, v: Tensor | None, rotary: Rotary, num_splits: int
) -> Sequence[Tensor]:
    inputs = (k, v, *problem[:5])
    with torch.no_grad():
        if k is not None:
            rotated_q = ops.append(k, v, *rotary, *problem)
            problem = problem if rotary.cos is None else problem._replace(q=rotated_q)
        results = ops.cached_attention(num_splits, *problem)
    return without_gradient(results, inputs, _NO_GRADIENT)


def _with_lengths(problem: Problem, length: int | None) -> Problem:
    q, table = problem.q, problem.block_table
    if table is not None:
        checks.check_block_table(table, problem.k, q)
    name, slots = ("k_cache", problem.k.shape[0]) if table is None else ("block_table", table.shape[0])
    if slots < (q.shape[0] if problem.cache_batch_idx is None else min(q.shape[0], 1)):
        raise ValueError(f"{name} holds {slots} sequences, but q has {q.shape[0]}: enlarge it")

    capacity = key_capacity(problem.k, table)
    if length is not None and length + problem.appended > capacity:
        raise ValueError(
            f"cache_seqlens is {length} and {problem.appended} are appended: the cache holds {capacity}"
        )
    for name, tensor in (
        ("cache_seqlens", problem.cache_seqlens),
        ("cache_batch_idx", problem.cache_batch_idx),
        ("cache_leftpad", problem.cache_leftpad),
    ):
        if tensor is not None:
            checks.check_indices(name, tensor, q)
            checks.check_batch(name, tensor.shape[0], q.shape[0])
    return problem._replace(max_seqlen_q=q.shape[1], max_seqlen_k=capacity)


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
