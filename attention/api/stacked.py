"""flash-attn 2's forms for q, k and v, or k and v, stacked in one tensor."""

from typing import Any

from torch import Tensor

from attention.api.arguments import Window
from attention.api.checks import DENSE, PACKED
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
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
    """Computes `flash_attn_func` for q, k and v stacked in one tensor.

    Args:
        qkv: (batch, seq, 3, heads, dim).
        dropout_p, softmax_scale, causal, window_size, softcap: As in `flash_attn_func`.
        alibi_slopes, deterministic, return_attn_probs: As in `flash_attn_func`.
        **extras: The other keywords of `flash_attn_func`, such as `return_lse`.

    Returns:
        What `flash_attn_func` returns. `out` is (batch, seq, heads, dim).

    Raises:
        TypeError, ValueError: As in `flash_attn_func`, or the stacked tensor has the wrong shape.

    Example:
        >>> import torch
        >>> from attention import flash_attn_qkvpacked_func
        >>> flash_attn_qkvpacked_func(torch.randn(2, 100, 3, 4, 64), causal=True).shape
        torch.Size([2, 100, 4, 64])
    """
    q, k, v = unpack("qkv", qkv, 3, DENSE)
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
    """Computes `flash_attn_func` for k and v stacked in one tensor.

    Args:
        q: (batch, queries, heads, dim).
        kv: (batch, keys, 2, kv_heads, dim).
        dropout_p, softmax_scale, causal, window_size, softcap: As in `flash_attn_func`.
        alibi_slopes, deterministic, return_attn_probs: As in `flash_attn_func`.
        **extras: The other keywords of `flash_attn_func`, such as `return_lse`.

    Returns:
        What `flash_attn_func` returns. `out` is (batch, queries, heads, dim).

    Raises:
        TypeError, ValueError: As in `flash_attn_func`, or the stacked tensor has the wrong shape.

    Example:
        >>> import torch
        >>> from attention import flash_attn_kvpacked_func
        >>> q, kv = torch.randn(2, 100, 4, 64), torch.randn(2, 300, 2, 1, 64)
        >>> flash_attn_kvpacked_func(q, kv).shape
        torch.Size([2, 100, 4, 64])
    """
    k, v = unpack("kv", kv, 2, DENSE)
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
    """Computes `flash_attn_varlen_func` for q, k and v stacked in one tensor.

    Args:
        qkv: (total, 3, heads, dim).
        cu_seqlens: int32 (batch + 1,): the sequences' boundaries, for queries and keys alike.
        max_seqlen: An upper bound on a sequence's length.
        dropout_p, softmax_scale, causal, window_size, softcap: As in `flash_attn_func`.
        alibi_slopes, deterministic, return_attn_probs: As in `flash_attn_func`.
        **extras: The other keywords of `flash_attn_varlen_func`, such as `return_lse`.

    Returns:
        What `flash_attn_varlen_func` returns. `out` is (total, heads, dim).

    Raises:
        TypeError, ValueError: As in `flash_attn_varlen_func`, or the stacked tensor has the wrong shape.

    Example:
        >>> import torch
        >>> from attention import flash_attn_varlen_qkvpacked_func
        >>> cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32)
        >>> flash_attn_varlen_qkvpacked_func(torch.randn(100, 3, 4, 64), cu_seqlens, 70).shape
        torch.Size([100, 4, 64])
    """
    q, k, v = unpack("qkv", qkv, 3, PACKED)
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
    """Computes `flash_attn_varlen_func` for k and v stacked in one tensor.

    Args:
        q: (total_q, heads, dim).
        kv: (total_k, 2, kv_heads, dim).
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k: As in `flash_attn_varlen_func`.
        dropout_p, softmax_scale, causal, window_size, softcap: As in `flash_attn_func`.
        alibi_slopes, deterministic, return_attn_probs: As in `flash_attn_func`.
        **extras: The other keywords of `flash_attn_varlen_func`, such as `return_lse`.

    Returns:
        What `flash_attn_varlen_func` returns. `out` is (total_q, heads, dim).

    Raises:
        TypeError, ValueError: As in `flash_attn_varlen_func`, or the stacked tensor has the wrong shape.

    Example:
        >>> import torch
        >>> from attention import flash_attn_varlen_kvpacked_func
        >>> q, kv = torch.randn(100, 4, 64), torch.randn(100, 2, 1, 64)
        >>> cu_seqlens = torch.tensor([0, 30, 100], dtype=torch.int32)
        >>> flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens, cu_seqlens, 70, 70).shape
        torch.Size([100, 4, 64])
    """
    k, v = unpack("kv", kv, 2, PACKED)
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*packed, *options, return_attn_probs, **extras)


def unpack(name: str, packed: Tensor, count: int, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Returns the `count` tensors that are stacked before the heads, each of which has `axes`."""
    check_stacked(name, packed, count, axes)
    return packed.unbind(-3)


def check_stacked(name: str, packed: Tensor, count: int, axes: tuple[str, ...]) -> None:
    check_tensor(name, packed)
    if packed.dim() != len(axes) + 1 or packed.shape[-3] != count:
        wanted = ", ".join((*axes[:-2], str(count), *axes[-2:]))
        raise ValueError(f"{name} must be ({wanted}), not {tuple(packed.shape)}")


def stacked_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[int, int, int]:
    """Returns the heads of q, k and v in a (batch, seq, heads + 2 * kv_heads, dim) tensor."""
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q must leave k and v equal shares of qkv's {heads} heads, but is {num_heads_q}"
        )
    kv_heads = (heads - num_heads_q) // 2
    return num_heads_q, kv_heads, kv_heads
