"""Chooses each query's keys for sparse attention, by an indexer's scores."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks, serving
from attention.api.arguments import autocast, checked_lengths
from attention.options import DTYPES, SCALE, UNBOUNDED
from attention.problem import MAX_INDEXER_DIM, MAX_INDEXER_HEADS
from fused_softmax.checks import as_flag, check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    count: int,
    *,
    softmax_scale: float = 1.0,
    causal: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: Tensor | None = None,
    key_scales: Tensor | None = None,
) -> Tensor:
    """Returns the indices of each query's `count` best keys, with no matrix of queries by keys in memory.

    A key's score is the sum over heads of `weights * relu(softmax_scale * q . k)`, in float32, as in
    DeepSeek's indexer. Among equal scores the lower index wins. A score that a NaN or an infinity enters
    ranks above all others. The result is repeatable, and a sequence's does not depend on the rest of the
    batch. It has no gradient. See docs/sparse.md.

    Args:
        q: The indexer's queries, (batch, queries, heads, dim), or (total_q, heads, dim) with `cu_seqlens_q`.
            `heads` and `dim` are each at most 256. An 8-bit q becomes bfloat16, and under autocast q takes
            k's dtype.
        k: Its keys, which all heads share: (batch, keys, dim). They are (total_k, dim) with `cu_seqlens_k`,
            and (pages, page_size, dim) with `block_table`. They have q's dtype, or 8 bits.
        weights: Each head's weight, shaped like q without `dim`, in float32, float16 or bfloat16.
        count: How many keys to choose for each query.
        softmax_scale: The factor on `q . k`. Only its sign changes the choice.
        causal: Query `i` sees only the keys up to `i + keys - queries`, in each sequence.
        cu_seqlens_q, cu_seqlens_k, seqused_k, block_table: As in `flash_attn_varlen_func`. Keys past a
            sequence's length are never read.
        max_seqlen_q, max_seqlen_k: Upper bounds on a sequence's queries and keys. `max_seqlen_k` sizes the
            scratch memory and the grid, so pass it if k or `block_table` has much more room than that.
        key_scales: float32, shaped like k without `dim`: a factor on each key's score, such as the scale
            with which that key was rounded to 8 bits.

    Returns:
        int32 (batch, queries, 1, count), or (total_q, 1, count). A query's indices ascend, and count from its
        sequence's first key. If it sees fewer than `count` keys, -1 fills the rest. A token that is in no
        sequence gets only -1.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, an option is out of range, or a sequence could have more than
            2^24 keys. On the CPU, also if a boundary, a length or a page is invalid, or a `max_seqlen` is too
            small. On a GPU, where looking would cost a sync, a sequence with an invalid index or more than
            `max_seqlen_k` keys gets only -1.

    Example:
        >>> import torch
        >>> from attention import select_keys
        >>> q, weights = torch.ones(1, 4, 2, 8), torch.ones(1, 4, 2)
        >>> k = torch.tensor([1.0, 3.0, 2.0, 4.0]).view(1, 4, 1).expand(1, 4, 8)
        >>> select_keys(q, k, weights, 2, causal=True)[0, :, 0].tolist()
        [[0, -1], [0, 1], [1, 2], [1, 3]]
    """
    is_packed = cu_seqlens_q is not None
    query_axes = ("total_q",) if is_packed else ("batch", "queries")
    key_axes = _key_axes(cu_seqlens_k, block_table)
    tensors = {
        "q": _in_slots("q", serving.widened(q, None), query_axes, "heads", "dim"),
        "k": _in_slots("k", k, key_axes, "dim").unsqueeze(2),
        "weights": _in_slots("weights", weights, query_axes, "heads"),
        "key_scales": None if key_scales is None else _in_slots("key_scales", key_scales, key_axes),
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_k": seqused_k,
        "block_table": block_table,
    }
    indices = call(_select_op, tensors, count, softmax_scale, causal, max_seqlen_q, max_seqlen_k)
    return indices.squeeze(0) if is_packed else indices


def _key_axes(cu_seqlens_k: Tensor | None, block_table: Tensor | None) -> tuple[str, ...]:
    if block_table is not None:
        return "pages", "page_size"
    return ("batch", "keys") if cu_seqlens_k is None else ("total_k",)


def _in_slots(name: str, tensor: Tensor, token_axes: tuple[str, ...], *other_axes: str) -> Tensor:
    """Checks a tensor's rank, and returns it as the op takes it: packed tokens as a batch of one."""
    check_tensor(name, tensor)
    checks.check_rank(name, tensor, (*token_axes, *other_axes))
    return tensor[None] if len(token_axes) == 1 else tensor


def _select_op(
    count: int,
    scale: float,
    causal: bool,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    key_scales: Tensor | None,
    **given: Tensor | None,
) -> OpCall:
    q = autocast(q, k.dtype if k.dtype in DTYPES else None)  # converting a whole cache would cost more
    checks.check_heads("q", q, q, widest=MAX_INDEXER_DIM)
    checks.check_heads("k", k, q, takes_float8=True, widest=MAX_INDEXER_DIM)
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have q's head dimension {q.shape[3]}, not {k.shape[3]}")
    if not 1 <= q.shape[2] <= MAX_INDEXER_HEADS:
        raise ValueError(f"q must have from 1 to {MAX_INDEXER_HEADS} heads, not {q.shape[2]}")
    checks.check_companion("weights", weights, q, DTYPES)
    if weights.shape != q.shape[:3]:
        raise ValueError("weights must have one value per query and head: give it q's shape without dim")
    if key_scales is not None:
        checks.check_companion("key_scales", key_scales, q, (torch.float32,))
        if key_scales.shape != k.shape[:2]:
            raise ValueError("key_scales must have one value per key: give it k's shape without dim")

    lengths = checked_lengths(q, given)
    checks.check_key_slots(q, k, lengths)
    return ops.select_keys, {
        "q": q,
        "k": k,
        "weights": weights,
        "count": checks.check_count("count", count),
        "scale": checks.check_in_range(SCALE, scale),
        "causal": as_flag("causal", causal),
        "max_seqlen_q": _bound("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": _bound("max_seqlen_k", max_seqlen_k),
        "key_scales": key_scales,
        **given,
    }


def _bound(name: str, given: Any) -> Any:
    """Returns a max_seqlen as the op takes it. Without one, the planner finds a bound from the shapes."""
    bound = checks.check_max_seqlen(name, given)
    return UNBOUNDED if bound is None else bound
