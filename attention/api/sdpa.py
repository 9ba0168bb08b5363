"""PyTorch's `scaled_dot_product_attention`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attention.api import checks
from attention.api.arguments import Options, dense_op
from attention.api.step import decode_step
from attention.plan.growth import KEY_GROWTH
from fused_softmax.checks import as_flag, check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall
from fused_softmax.runtime.spec import Tensors

NAMES = ("query", "key", "value")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `torch.nn.functional.scaled_dot_product_attention` with our kernels.

    The leading dimensions of query, key and value broadcast. The dtypes and head dimensions are those of
    `flash_attn_func`. Nested tensors are refused: use `flash_attn_varlen_func`.

    Args:
        query: (..., heads, queries, dim).
        key: (..., kv_heads, keys, dim).
        value: (..., kv_heads, keys, v_dim).
        attn_mask: Boolean, where True keeps a score, or floating-point, to be added to the scores. It must
            broadcast to (..., heads, queries, keys). It may also be PyTorch's `causal_lower_right` or
            `causal_upper_left`.
        dropout_p: The probability of dropping an attention weight. The random numbers are not PyTorch's.
        is_causal: Hides the keys after each query's diagonal. The diagonal is aligned top-left, so the first
            query sees one key. It applies together with `attn_mask`.
        scale: The factor on the scores. None means `dim ** -0.5`.
        enable_gqa: Allows `heads` to be any multiple of `kv_heads`.

    Returns:
        (..., heads, queries, v_dim), in query's dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or an option is out of range.

    Example:
        >>> import torch
        >>> from attention import scaled_dot_product_attention
        >>> q, k, v = torch.randn(3, 2, 4, 100, 64)
        >>> out = scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        >>> torch.allclose(out, expected, atol=1e-5)
        True
    """
    numbers = scale, is_causal, dropout_p, enable_gqa
    out = decode_step(_step_op, numbers, query, key, value, attn_mask, heads_first=True)
    if out is not None:
        return out
    tensors, leading = heads_first(query, key, value, enable_gqa)
    queries = query.shape[-2]
    keys = key.shape[-2]
    top_left = True
    if type(attn_mask).__name__ == "CausalBias":  # importing the class would import PyTorch's compiler
        top_left = _is_top_left(attn_mask, queries, keys, is_causal)
        is_causal = True
        attn_mask = None
    if attn_mask is not None:
        tensors["attn_mask"] = _folded_mask(attn_mask, (*leading, queries, keys))
    options = Options(
        softmax_scale=scale,
        causal=as_flag("is_causal", is_causal),
        dropout_p=dropout_p,
        top_left=top_left,
        names=NAMES,
    )
    out = call(dense_op, tensors, options, growth=KEY_GROWTH)[0]
    out = laid_out_like(query, out)
    return out if len(leading) == 2 else out.view(*leading, queries, value.shape[-1])


def _step_op(
    scale: float | None, is_causal: bool, dropout_p: float, enable_gqa: bool, **tensors: Tensor
) -> OpCall | None:
    """Validates a decode step, whose tensors are transposed already. Dropout would draw a seed."""
    query, key, value = (tensors[name].transpose(1, 2) for name in ("q", "k", "v"))
    if dropout_p or not _broadcasts_nothing(query.shape, key.shape, value.shape, enable_gqa):
        return None
    if "attn_mask" in tensors:
        _folded_mask(tensors["attn_mask"], (*query.shape[:3], key.shape[2]))  # for its errors
    return dense_op(Options(scale, is_causal, dropout_p=dropout_p, top_left=True, names=NAMES), **tensors)


def heads_first(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensors, list[int]]:
    """Returns q, k and v as (batch, seq, heads, dim), and the result's dimensions before its last two."""
    tensors = (query, key, value)
    for name, tensor in zip(NAMES, tensors, strict=True):
        check_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must be (..., seq, dim), not {tuple(tensor.shape)}")
    q = query.shape
    if _broadcasts_nothing(q, key.shape, value.shape, enable_gqa):
        views = {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
        return views, [q[0], q[1]]
    return _broadcast_and_folded(tensors, enable_gqa)


def _broadcasts_nothing(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> bool:
    """Whether these shapes are all (batch, heads, seq, dim), with one batch and heads that agree."""
    are_all_4d = len(q) == 4 and len(k) == 4 and len(v) == 4
    return are_all_4d and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _broadcast_and_folded(tensors: Sequence[Tensor], enable_gqa: bool) -> tuple[Tensors, list[int]]:
    """As `heads_first`, for tensors of any rank: their leading dimensions broadcast and become the batch."""
    rank = max([tensor.dim() for tensor in tensors])
    q, k, v = (tensor[(None,) * (max(rank, 4) - tensor.dim())] for tensor in tensors)
    batch = [_common([x.shape[axis] for x in (q, k, v)], "leading sizes") for axis in range(q.dim() - 3)]
    if enable_gqa and k.shape[-3] != v.shape[-3] and 0 not in (k.shape[-3], v.shape[-3]):
        both = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(both // x.shape[-3], -3) for x in (k, v))
    heads = q.shape[-3]
    kv_heads = _common([k.shape[-3], v.shape[-3]], "heads")
    if not enable_gqa:
        heads = _common([heads, kv_heads], "heads, unless enable_gqa=True")
    q, k, v = (
        _folded(x, batch, count).transpose(1, 2) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    return {"q": q, "k": k, "v": v}, [*batch, heads][max(4 - rank, 0) :]


def laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Returns our (batch, seq, heads, dim) result with the heads first.

    As in PyTorch, callers may count on `view`: the result is contiguous unless a 4D query has its heads
    inside its tokens, as a transposed projection does. Gaps in the query, or an expansion, do not matter.
    """
    out = out.transpose(1, 2)
    has_heads_inside = query.dim() == 4 and 0 < query.stride(1) < query.stride(2)
    return out if has_heads_inside else out.contiguous()


def _common(sizes: Sequence[int], what: str) -> int:
    """Returns the size that `sizes` broadcast to."""
    wanted = [size for size in sizes if size != 1]
    if any(size != wanted[0] for size in wanted):
        raise ValueError(f"query, key and value must have equal or single {what}, not {tuple(sizes)}")
    return wanted[0] if wanted else 1


def _folded(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """Expands x to (*batch, heads, rows, columns), and flattens the dimensions of `batch` into one."""
    if list(x.shape[:-2]) != [*batch, heads]:
        x = x.expand(*batch, heads, *x.shape[-2:])
    return x.flatten(0, -4)


def _folded_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    check_tensor("attn_mask", mask)
    mask = checks.check_broadcast("attn_mask", mask, scores, "..., queries, keys")
    if mask.dim() <= 4:
        return mask
    is_shared = all(size == 1 for size in mask.shape[:-3])
    return _folded(mask, mask.shape[:-3] if is_shared else scores[:-3], mask.shape[-3])


def _is_top_left(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a causal bias: make it for ({queries}, {keys}), and leave is_causal out"
        )
    return bias.variant.name != "LOWER_RIGHT"
