"""flash-attn 2's functions for training. docs/attention.md has the meaning of each argument."""

from typing import Any

import torch
from torch import Tensor

from attention import ops
from attention.api import checks
from attention.api.checks import PACKED
from attention.api.options import (
    Options,
    Window,
    attend,
    autocast,
    dense_problem,
    op_for,
    taking_mods,
    with_options,
)
from attention.mods.tracing import Mod
from attention.problem import Lengths, Problem, arguments_of, key_capacity
from fused_softmax.runtime.dispatch import call
from fused_softmax.runtime.op import OpCall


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
    tensors: Any = dict(q=q, k=k, v=v, attn_mask=attn_mask, sink=learnable_sink, alibi_slopes=alibi_slopes)
    options = Options(
        softmax_scale, causal, window_size, softcap, dropout_p, deterministic, score_mod, mask_mod
    )
    if return_attn_probs:
        return _with_probabilities(dense_problem(options, **tensors))
    results = call(_dense, tensors, options)
    return results[:2] if return_lse else results[0]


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
        if checks.check_real("dropout_p", dropout_p, 0, 1) > 0:
            raise ValueError("dropout_p must be 0 with block_table, which is for inference")
    else:
        k, v = k[None], v[None]
    longest = [
        _longest("max_seqlen_q", max_seqlen_q, q.shape[0], attn_mask, -2, return_attn_probs),
        _longest(
            "max_seqlen_k", max_seqlen_k, key_capacity(k, block_table), attn_mask, -1, return_attn_probs
        ),
    ]
    lengths = Lengths(longest[0], longest[1], cu_seqlens_q, cu_seqlens_k, block_table=block_table)
    options = Options(
        softmax_scale, causal, window_size, softcap, dropout_p, deterministic, score_mod, mask_mod
    )
    problem = with_options(q[None], k, v, lengths, options, attn_mask, learnable_sink, alibi_slopes)
    out, lse, *rest = _with_probabilities(problem) if return_attn_probs else attend(problem)[:2]
    out, lse = out.squeeze(0), lse.squeeze(0)
    return (out, lse, *rest) if return_attn_probs or return_lse else out


def _longest(name: str, given: Any, total: int, mask: Tensor | None, axis: int, is_a_size: bool) -> Any:
    """Kernels take max_seqlen as a hint. So a compiled program takes a bound in place of a tensor's value."""
    if not (isinstance(given, Tensor) and torch.compiler.is_compiling()):
        return checks.check_count(name, given)
    if isinstance(mask, Tensor) and mask.dim() >= -axis and mask.shape[axis] != 1:
        return mask.shape[axis]
    return given.item() if is_a_size else total


def _dense(options: Options, **tensors: Any) -> OpCall:
    problem = dense_problem(options, **tensors)
    # Only one query a sequence is decoded, and never split, so that its bits do not depend on the batch.
    return op_for(problem, num_splits=1 if problem.q.shape[1] == 1 else None)


def _with_probabilities(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """As in flash-attn, they are empty without dropout: its users ask for them to get the LSE."""
    results, q = attend(problem, num_splits=None), problem.q
    if problem.dropout.seed is None:
        return results[0], results[1], q.new_empty(0)
    saved = dict(zip(ops.RESULTS, results, strict=True), dout=results[0], dlse=None, has_all_keys=True)
    with torch.no_grad():
        backward = taking_mods(ops.attention_backward, problem)
        recorded = backward(**arguments_of(problem), **saved, record="probabilities", learned="")[3]
    return results[0], results[1], recorded.to(q.dtype)
