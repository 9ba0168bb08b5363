"""flash-attn 3's public functions, in its order of arguments.

`pack_gqa`, `sm_margin` and `scheduler_metadata` tune flash-attn's own kernels and change no result, so they
have no effect. `learnable_sink` is our addition: without it, transformers silently drops a model's sinks.
"""

from typing import Any

import torch
from torch import Tensor

from attention.api import checks, flash, kvcache, serving
from attention.api.arguments import Options, Window, dense_problem, op_for
from attention.api.merge import merge_attention_states
from attention.api.stacked import stacked_heads, unpack
from attention.problem import FLOAT8
from attention.shim import appending, latent
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Computes `attention.flash_attn_func`. Returns `out`, or `(out, lse)` with `return_attn_probs`.

    With `qv`, the scores are `q . k + qv . v`. With 8-bit inputs or a descale there is no gradient.
    """
    check_tensor("k", k)
    descales: dict[str, Any] = dict(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if qv is not None:
        q, k = latent.joined(q, qv, k, v, descales)
    options: dict[str, Any] = dict(
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=serving.as_window(window_size),
        attention_chunk=attention_chunk,
        softcap=softcap,
    )
    if k.dtype in FLOAT8 or any(factor is not None for factor in descales.values()):
        check_tensor("q", q)
        checks.check_batch("k", len(k), len(q))  # a cache could have spare slots
        results = kvcache.flash_attn_with_kvcache(
            q,
            k,
            v,
            **options,
            **descales,
            num_splits=num_splits,
            learnable_sink=learnable_sink,
            return_lse=True,
        )
    elif num_splits == 1:
        results = flash.flash_attn_func(
            q, k, v, **options, deterministic=deterministic, learnable_sink=learnable_sink, return_lse=True
        )
    else:
        tensors = {"q": q, "k": k, "v": v, "sink": learnable_sink}
        results = call(_split_op, tensors, Options(**options, deterministic=deterministic), num_splits)
    return results[:2] if return_attn_probs else results[0]


def _split_op(options: Options, num_splits: int, **tensors: Any) -> OpCall:
    return op_for(dense_problem(options, **tensors), serving.check_num_splits(num_splits))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Computes `flash_attn_func` for one tensor.

    `qkv` is (batch, seq, 3, heads, dim), or with `num_heads_q` (batch, seq, heads + 2 * kv_heads, dim).
    """
    check_tensor("qkv", qkv)
    if qkv.dim() == len(checks.DENSE):
        q, k, v = qkv.split(stacked_heads(qkv, num_heads_q), 2)
    else:
        q, k, v = unpack("qkv", qkv, 3, checks.DENSE)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Computes `attention.flash_attn_varlen_func`. Returns `out`, or `(out, lse)` with `return_attn_probs`.

    Where a `cu_seqlens` is None, that side is a padded (batch, seq, heads, dim) tensor.
    """
    descales: dict[str, Any] = dict(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if qv is not None:
        q, k = latent.joined(q, qv, k, v, descales)
    padded_shape = None
    if cu_seqlens_q is None:
        cu_seqlens_q = _padded_boundaries("q", q)
        padded_shape = q.shape[:2]
        max_seqlen_q = q.shape[1]
        q = q.flatten(0, 1)
    if cu_seqlens_k is None:
        cu_seqlens_k = _padded_boundaries("k", k)
        max_seqlen_k = k.shape[1]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    out, lse = flash.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        deterministic=deterministic,
        learnable_sink=learnable_sink,
        return_lse=True,
        **descales,
    )
    if padded_shape is not None:
        out = out.unflatten(0, padded_shape)
        lse = lse.unflatten(1, padded_shape).transpose(0, 1)
    return (out, lse) if return_attn_probs else out


def _padded_boundaries(name: str, padded: Tensor) -> Tensor:
    """Returns the `cu_seqlens` that a (batch, seq, heads, dim) tensor has once it is flattened."""
    check_tensor(name, padded)
    checks.check_rank(name, padded, checks.DENSE)
    return torch.arange(len(padded) + 1, dtype=torch.int32, device=padded.device) * padded.shape[1]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
) -> Any:
    """Computes `attention.flash_attn_with_kvcache`, and returns `out`.

    With `return_softmax_lse` it returns `(out, lse, empty, empty)`: flash-attn's last two are its workspace.
    """
    arguments: dict[str, Any] = dict(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        k=k,
        v=v,
        qv=qv,
        rotary_cos=None if rotary_cos is None else serving.widened(rotary_cos, None),
        rotary_sin=None if rotary_sin is None else serving.widened(rotary_sin, None),
        # Without tables, flash-attn 3 has no use for it, and its callers pass it all the same.
        rotary_seqlens=None if rotary_cos is None else rotary_seqlens,
        rotary_interleaved=rotary_interleaved,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        learnable_sink=learnable_sink,
        return_lse=True,
    )
    if qv is not None:
        out, lse = latent.attend_to_caches(**arguments)
    elif rotary_cos is not None and _have_one_8_bit_dtype(k, v, k_cache):
        out, lse = appending.attend_with_8_bit_rotation(**arguments)
    else:
        out, lse = kvcache.flash_attn_with_kvcache(**arguments)
    return with_workspace(out, lse) if return_softmax_lse else out


def _have_one_8_bit_dtype(*tensors: Tensor | None) -> bool:
    return any(all(isinstance(x, Tensor) and x.dtype == dtype for x in tensors) for dtype in FLOAT8)


def with_workspace(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Adds the two further results of flash-attn 3's forward pass, as they are without split-KV."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, seq, heads, dim) outputs by their (splits, batch, seq, heads) LSEs."""
    check_tensor("lse_partial", lse_partial)
    merged, lse = merge_attention_states(out_partial, lse_partial.mT)
    return written_to(out, merged.to(out_dtype or merged.dtype)), lse.mT


def written_to(out: Tensor | None, result: Tensor) -> Tensor:
    """Returns `result`, or the caller's tensor `out` with its values."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out must have the result's shape {tuple(result.shape)}, not {tuple(out.shape)}")
    return out.copy_(result)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """Returns an empty table to pass as `scheduler_metadata`, since each of our calls makes its own."""
    return cache_seqlens.new_empty(0)
