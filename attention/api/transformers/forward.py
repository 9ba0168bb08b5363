"""The attention function, and its registration."""

from typing import Any

import torch
from torch import Tensor

from attention.api import calls, checks
from attention.api.options import Options, with_bias, with_options
from attention.api.transformers.band_mask import BandMask
from attention.problem import Problem

# What some models pass to change which keys count, and we would otherwise ignore.
_REFUSED = ("head_mask", "indices", "block_indices", "block_table")


def register_transformers() -> None:
    """Makes `attn_implementation="fused_softmax"` available."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("transformers 5 is needed: pip install 'fused-softmax[transformers]'") from error
    from attention.api.transformers.masks import make_mask

    AttentionInterface.register("fused_softmax", attend)
    AttentionMaskInterface.register("fused_softmax", make_mask)  # without one, padding is silently dropped


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, seq, dim) tensors, and returns (batch, seq, heads, dim) and no weights."""
    _refuse_what_is_not_fused(extras)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))

    def check() -> Problem:
        problem = calls.dense_problem(q, k, v, ("query", "key", "value"))
        options = Options(scaling, softcap=softcap or 0.0, learnable_sink=s_aux, attn_mask=position_bias)
        problem = calls.with_dropout(with_options(problem, options), dropout)
        return _masked(problem, attention_mask, module, extras)

    mask = attention_mask
    if isinstance(mask, BandMask) and mask.edges is None and extras.get("cu_seq_lens_q") is None:
        given = Problem(q, k, v, position_bias, s_aux, key_mask=mask.padding, cache_seqlens=mask.lengths)
        settings = ("transformers", scaling, softcap, dropout, mask.reach, mask.shape)
        return calls.attend_repeatedly(given, settings, check)[0], None
    return calls.attend(check())[0].view(*q.shape[:3], v.shape[3]), None


def _refuse_what_is_not_fused(extras: dict[str, Any]) -> None:
    for name in ("output_attentions", *_REFUSED):
        if extras.get(name) is not None and extras[name] is not False:
            raise NotImplementedError(f"{name} cannot be fused: use attn_implementation='eager' for it")


def _masked(
    problem: Problem, mask: Tensor | None, module: torch.nn.Module, extras: dict[str, Any]
) -> Problem:
    (batch, queries, heads, _), keys = problem.q.shape, problem.k.shape[1]
    if mask is None:
        return _without_mask(problem, module, extras)
    if isinstance(mask, BandMask) and mask.shape == (batch, 1, queries, keys):
        banded = problem._replace(left=mask.reach.left, right=mask.reach.right)
        if mask.edges is None:
            banded = banded._replace(key_mask=mask.padding, cache_seqlens=mask.lengths)
            return _packed(banded, extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k"))
        if problem.attn_mask is None:
            return _packed(banded, mask.edges, mask.edges)

    mask = mask.dense() if isinstance(mask, BandMask) else mask
    checks.check_companion("attention_mask", mask, problem.q, (torch.bool, *checks.DTYPES))
    scores = (batch, heads, queries, keys)
    mask = checks.check_broadcast("attention_mask", mask[..., :keys], scores, "batch, heads, queries, keys")
    return problem._replace(
        attn_mask=mask if problem.attn_mask is None else with_bias(mask, problem.attn_mask)
    )


def _without_mask(problem: Problem, module: torch.nn.Module, extras: dict[str, Any]) -> Problem:
    """For models that do not call the mask function, the arguments tell what a flash kernel would do."""
    is_causal, window = extras.get("is_causal"), extras.get("sliding_window")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    reach = window - 1 if window else -1
    left, right = checks.check_window((reach, reach), is_causal and problem.q.shape[1] > 1)
    problem = problem._replace(left=left, right=right)
    return _packed(problem, extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k"))


def _packed(problem: Problem, query_edges: Tensor | None, key_edges: Tensor | None) -> Problem:
    if query_edges is None or key_edges is None:
        return problem
    if any(x is not None for x in (problem.attn_mask, problem.key_mask, problem.cache_seqlens)):
        raise NotImplementedError(
            "cu_seq_lens_q goes with no padding, position bias or static cache: leave it out"
        )
    q, k, v = (x.flatten(0, 1)[None] for x in problem[:3])
    return problem._replace(q=q, k=k, v=v, cu_seqlens_q=query_edges.int(), cu_seqlens_k=key_edges.int())
