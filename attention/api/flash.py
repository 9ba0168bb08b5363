"""flash-attn 2's functions for training. docs/attention.md has the meaning of each argument."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import calls, checks
from attention.api.checks import PACKED
from attention.api.options import Options, Window, autocast, with_options
from attention.autograd import without_gradient
from attention.mods.tracing import Mod
from attention.problem import Problem


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(q k^T * softmax_scale) v on (batch, seq, heads, dim) tensors.

    Returns `out`, or `(out, lse)` with `return_lse`, or `(out, lse, probabilities)` with `return_attn_probs`.
    """
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        learnable_sink,
        attn_mask,
        score_mod,
        mask_mod,
    )
    # A mod breaks a compiled graph, and PyTorch 2.11 cannot carry a result of _replace across that.
    problem = with_options(calls.dense_problem(q, k, v), options)._replace(deterministic=bool(deterministic))
    out, lse, probabilities = _attend(problem, dropout_p, return_attn_probs)
    return (out, lse, probabilities) if return_attn_probs else (out, lse) if return_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
    *,
    learnable_sink: Tensor | None = None,
    attn_mask: Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` on (total, heads, dim) tensors. Sequence `i` starts at token `cu_seqlens[i]`.

    With `block_table`, k and v are (pages, page_size, heads, dim), and there is no gradient.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    checks.check_heads("q", q, q, PACKED)
    checks.check_keys(
        ("k", "v"), k, v, q, PACKED if block_table is None else ("pages", "page_size", *PACKED[1:])
    )
    checks.check_indices("cu_seqlens_q", cu_seqlens_q, q, ("batch + 1",))
    checks.check_indices("cu_seqlens_k", cu_seqlens_k, q, ("batch + 1",))
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError(
            "cu_seqlens_q is empty: it needs an entry more than there are sequences, the first 0"
        )
    checks.check_batch("cu_seqlens_k", cu_seqlens_k.shape[0] - 1, cu_seqlens_q.shape[0] - 1)
    if block_table is not None:
        checks.check_block_table(block_table, k, q)
        checks.check_batch("block_table", block_table.shape[0], cu_seqlens_q.shape[0] - 1)
    problem = Problem(
        q[None],
        k[None] if block_table is None else k,
        v[None] if block_table is None else v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        max_seqlen_q=checks.check_count("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=checks.check_count("max_seqlen_k", max_seqlen_k),
        deterministic=bool(deterministic),
    )
    options = Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        learnable_sink,
        attn_mask,
        score_mod,
        mask_mod,
    )
    out, lse, probabilities = _attend(with_options(problem, options), dropout_p, return_attn_probs)
    out, lse = out.squeeze(0), lse.squeeze(0)
    return (out, lse, probabilities) if return_attn_probs else (out, lse) if return_lse else out


def _attend(problem: Problem, dropout_p: float, with_probabilities: bool) -> tuple[Tensor, Tensor, Any]:
    q = problem.q
    if problem.block_table is not None:
        if checks.check_real("dropout_p", dropout_p, 0, 1) > 0:
            raise ValueError("dropout_p must be 0 with block_table, which is for inference")
        with torch.no_grad():
            out, lse, _, _ = ops.attention(*problem)
        out, lse = without_gradient(
            (out, lse), problem[:5], "block_table has no backward: pass packed k and v"
        )
        return out, lse, q.new_empty(0)

    problem = calls.with_dropout(problem, dropout_p)
    out, lse, shift, normaliser = ops.attention(*problem)
    if not (with_probabilities and dropout_p > 0):  # as in flash-attn, whose users ask for it to get the LSE
        return out, lse, q.new_empty(0) if with_probabilities else None
    with torch.no_grad():
        results = ops.attention_backward(out, None, "probabilities", out, lse, shift, normaliser, *problem)
    return out, lse, results[3].to(q.dtype)
