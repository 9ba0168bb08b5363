"""Sparse attention: each query attends to the keys that its indices name."""

from typing import Any

from torch import Tensor

from attention.api import checks, serving
from attention.api.arguments import Options, autocast, checked_lengths, checked_problem, named_sink, op_for
from attention.api.flash import packed_problem
from attention.options import INDICES
from attention.problem import Problem, has_backward
from fused_softmax.checks import check_tensor
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    block_size: int = 1,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    learnable_sink: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
) -> Any:
    """Computes attention over the keys that `indices` names for each query, as in DeepSeek V3.2.

    The result is that of `flash_attn_func` under the mask that keeps the named keys. So a repeated index
    counts once, and the order of a query's indices changes no bit. No other key is read. A query with no key
    has output 0. Gradients flow to q, k, v and `learnable_sink`, except with `block_table`, an 8-bit cache or
    a descale. See docs/sparse.md.

    Args:
        q: Queries, (batch, queries, heads, dim), or with `cu_seqlens_q` (total_q, heads, dim).
        k: Keys, (batch, keys, kv_heads, dim), in q's dtype or an 8-bit float. With `block_table` they are
            (pages, page_size, kv_heads, dim), and otherwise with `cu_seqlens_k` (total_k, kv_heads, dim).
        v: Values, shaped like k but for the last dimension, `v_dim`. They may be k's first columns.
        indices: int32 or int64, (batch, queries, kv_heads or 1, chosen), or with `cu_seqlens_q`
            (total_q, kv_heads or 1, chosen). An entry counts from its sequence's first key. A negative one
            names none.
        block_size: Entry `i` names the keys from `i * block_size` up to the next block or the sequence's end.
        softmax_scale, softcap, learnable_sink: As in `flash_attn_func`.
        causal: Hides the named keys that come after a query's diagonal, which is aligned bottom-right.
        deterministic: Makes a GPU's backward pass bitwise repeatable. It costs up to 16 float32 copies of dK
            and dV, and leaves most of the GPU idle unless there are many sequences or KV heads.
        return_lse: Also returns the log-sum-exp (LSE): float32, (batch, heads, queries) or (heads, total_q).
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k: As in `flash_attn_varlen_func`.
        seqused_k: int32 (batch,): how many keys each sequence has.
        block_table: int32 (batch, pages). Entries for pages that hold no named key may point anywhere.
        k_descale, v_descale: As in `flash_attn_with_kvcache`.
        num_splits: Into how many parts a query's keys are split, where no gradient is needed. With 0, a call
            on a cache takes as many as fill the machine, and any other call one.

    Returns:
        `out`, which is shaped like q but for the last dimension, `v_dim`; or `(out, lse)` with `return_lse`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices disagree, or an option is out of range. On the CPU, also if an index is
            past its sequence's end, or a boundary, a length or a page is invalid. On a GPU, where looking
            would cost a sync, that query gets NaN.

    Example:
        >>> import torch
        >>> from attention import flash_attn_func, sparse_attention
        >>> q, (k, v) = torch.randn(1, 1, 32, 64), torch.randn(2, 1, 1000, 1, 64)
        >>> indices = torch.tensor([900, 3, -1, 41]).view(1, 1, 1, 4)
        >>> out = sparse_attention(q, k, v, indices)
        >>> torch.allclose(out, flash_attn_func(q, k[:, [3, 41, 900]], v[:, [3, 41, 900]]), atol=1e-5)
        True
    """
    is_packed = cu_seqlens_q is not None
    if is_packed:
        check_tensor("indices", indices)
        checks.check_rank("indices", indices, ("total", "kv_heads or 1", "chosen"))
        q, indices = serving.with_slot("q", q), indices[None]
        if cu_seqlens_k is not None and block_table is None:
            k, v = serving.with_slot("k", k), serving.with_slot("v", v)
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "indices": indices,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_k": seqused_k,
        "block_table": block_table,
        "k_descale": k_descale,
        "v_descale": v_descale,
        **named_sink(learnable_sink, is_packed=is_packed),
    }
    options = Options(
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        deterministic=deterministic,
        block_size=block_size,
    )
    out, lse, *_ = call(_sparse_op, tensors, options, max_seqlen_q, max_seqlen_k, num_splits)
    if is_packed:
        out, lse = out.squeeze(0), lse.squeeze(0)
    return (out, lse) if return_lse else out


def with_indices(problem: Problem, indices: Tensor) -> Problem:
    """Validates (batch, queries, kv_heads or 1, chosen) indices, and makes the problem sparse."""
    q = problem.q
    checks.check_companion("indices", indices, q, INDICES.dtypes)
    checks.check_rank("indices", indices, ("batch", "queries", "kv_heads or 1", "chosen"))
    if indices.shape[:2] != q.shape[:2]:
        first = 0 if problem.lengths.cu_seqlens_q is None else 1  # of the dimensions that the caller has
        raise ValueError(
            f"indices must start with q's {tuple(q.shape[first:2])}, not {tuple(indices.shape[first:2])}: "
            "expand indices that several queries share"
        )
    kv_heads = problem.k.shape[2]
    if indices.shape[2] != 1 and indices.shape[2] != kv_heads:
        raise ValueError(
            f"indices must have a row for each of {kv_heads} KV heads, or 1, not {indices.shape[2]}"
        )
    checks.check_count("indices' last dimension", indices.shape[3])
    return problem._replace(mask=problem.mask._replace(indices=indices))


def _sparse_op(
    options: Options, max_seqlen_q: Any, max_seqlen_k: Any, num_splits: int, indices: Tensor, **tensors: Any
) -> OpCall:
    if tensors["cu_seqlens_q"] is not None:
        problem = packed_problem(options, max_seqlen_q, max_seqlen_k, bounds_are_sizes=False, **tensors)
    elif any(given is not None for given in (tensors["cu_seqlens_k"], max_seqlen_q, max_seqlen_k)):
        raise ValueError(
            "cu_seqlens_k and max_seqlen are for a packed q: pass cu_seqlens_q, or use seqused_k"
        )
    else:
        problem = _unpacked_problem(options, **tensors)
    problem = with_indices(problem, indices)

    num_splits = serving.check_num_splits(num_splits)
    # A batch like one in training is split only if it asks, so that its bits do not depend on its size.
    is_like_training = problem.lengths.seqused_k is None and has_backward(problem)
    return op_for(problem, max(num_splits, 1) if is_like_training else num_splits)


def _unpacked_problem(options: Options, q: Tensor, k: Tensor, v: Tensor, **given: Tensor | None) -> Problem:
    """Validates a call on (batch, queries, heads, dim) queries, and keys that may be a cache."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.check_heads("q", q, q)
    lengths = checked_lengths(q, given)
    checks.check_cache(k, v, q, lengths)
    return checked_problem(q, k, v, lengths, options, given)
