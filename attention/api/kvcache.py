"""flash-attn 2's function for serving. docs/serving.md has the meaning of each argument."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks
from attention.api.options import Options, Window, autocast, with_options
from attention.problem import Lengths, arguments_of, key_capacity
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.dispatch import call
from fused_softmax.runtime.op import OpCall

_MOST_SPLITS = 256
_BY_SEQUENCE = ("cache_seqlens", "cache_batch_idx", "cache_leftpad")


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
    length = None
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        check_tensor("q", q)
        length = checks.check_count("cache_seqlens", cache_seqlens)
        cache_seqlens = q.new_full(q.shape[:1], length, dtype=torch.int32)
    tensors = {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "block_table": block_table,
        "attn_mask": attn_mask,
        "sink": learnable_sink,
        "alibi_slopes": alibi_slopes,
        "new_k": k,
        "new_v": v,
        "cos": rotary_cos,
        "sin": rotary_sin,
    }
    options = Options(softmax_scale, causal, window_size, softcap)
    results = call(_validate, tensors, options, length, rotary_interleaved, num_splits)
    return results if return_softmax_lse or return_lse else results[0]


def _validate(
    options: Options, length: int | None, interleaved: bool, num_splits: int, **given: Any
) -> OpCall:
    q, k, v, new_k, new_v, cos, sin = (
        given.pop(name) for name in ("q", "k", "v", "new_k", "new_v", "cos", "sin")
    )
    indices = {name: given.pop(name) for name in (*_BY_SEQUENCE, "block_table")}
    checks.check_heads("k_cache", k, k)
    q = autocast(q, k.dtype)
    checks.check_heads("q", q, q)
    checks.check_keys(("k_cache", "v_cache"), k, v, q)
    if new_k is not None or new_v is not None:
        if new_k is None or new_v is None or indices["cache_seqlens"] is None:
            raise ValueError("to append, pass all of k, v and cache_seqlens")
        new_k, new_v = autocast(new_k, q.dtype), autocast(new_v, q.dtype)
        _check_new_tokens(new_k, new_v, q, v)
    lengths = _lengths(q, k, indices, length, 0 if new_k is None else new_k.shape[1])
    arguments = arguments_of(with_options(q, k, v, lengths, options, **given))
    arguments["num_splits"] = checks.check_count("num_splits", num_splits, _MOST_SPLITS)
    _check_rotary(cos, sin, q, new_k)
    if new_k is None:
        return ops.inference, arguments
    arguments.update(new_k=new_k, new_v=new_v, cos=cos, sin=sin, interleaved=bool(interleaved))
    return ops.inference_with_append, arguments


def _lengths(q: Tensor, k: Tensor, indices: dict[str, Any], length: int | None, appended: int) -> Lengths:
    """`length` is cache_seqlens, if that was an integer."""
    table = indices["block_table"]
    if table is not None:
        checks.check_block_table(table, k, q)
    name, slots = ("k_cache", k.shape[0]) if table is None else ("block_table", table.shape[0])
    if slots < (q.shape[0] if indices["cache_batch_idx"] is None else min(q.shape[0], 1)):
        raise ValueError(f"{name} holds {slots} sequences, but q has {q.shape[0]}: enlarge it")
    capacity = key_capacity(k, table)
    if length is not None and length + appended > capacity:
        raise ValueError(f"cache_seqlens is {length} and {appended} are appended: the cache holds {capacity}")
    for name in _BY_SEQUENCE:
        if indices[name] is not None:
            checks.check_indices(name, indices[name], q)
            checks.check_batch(name, indices[name].shape[0], q.shape[0])
    return Lengths(q.shape[1], capacity, **indices)


def _check_new_tokens(k: Tensor, v: Tensor, q: Tensor, v_cache: Tensor) -> None:
    checks.check_keys(("k", "v"), k, v, q)
    checks.check_batch("k", k.shape[0], q.shape[0])
    if v.shape[2:] != v_cache.shape[2:]:
        raise ValueError(
            f"v must have the cache's (heads, dim) {tuple(v_cache.shape[2:])}, not {tuple(v.shape[2:])}"
        )


def _check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor, k: Tensor | None) -> None:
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
