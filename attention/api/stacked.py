"""flash-attn 2's forms for q, k and v stacked in one tensor. `extras` are the keyword-only arguments."""

from typing import Any

from torch import Tensor

from attention.api.checks import DENSE, PACKED
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.options import Window
from fused_softmax.checks import check_tensor


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` on (batch, seq, 3, heads, dim)."""
    q, k, v = _unpack("qkv", qkv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs, **extras)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` with `kv` as (batch, seq, 2, heads, dim)."""
    k, v = _unpack("kv", kv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs, **extras)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func` on (total, 3, heads, dim)."""
    q, k, v = _unpack("qkv", qkv, PACKED)
    packed = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*packed, *options, return_attn_probs, **extras)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as (total, 2, heads, dim)."""
    k, v = _unpack("kv", kv, PACKED)
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*packed, *options, return_attn_probs, **extras)


def _unpack(name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    check_tensor(name, packed)
    if packed.dim() != len(axes) + 1 or packed.shape[-3] != len(name):
        wanted = ", ".join((*axes[:-2], str(len(name)), *axes[-2:]))
        raise ValueError(f"{name} must be ({wanted}), not {tuple(packed.shape)}")
    return packed.unbind(-3)
