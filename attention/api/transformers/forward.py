"""The attention function, and its registration."""

from typing import Any

import torch
from torch import Tensor

from attention.api import checks
from attention.api.options import Options, dense_problem, op_for, with_bias
from attention.api.sdpa import NAMES
from attention.api.transformers.band_mask import BandMask
from attention.problem import UNBOUNDED
from fused_softmax.runtime.dispatch import OpCall, call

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
    band, masks = _masks(attention_mask, position_bias, q, k.shape[1], module, extras)
    options = Options(scaling, softcap=softcap or 0.0, dropout_p=dropout, band=band, names=NAMES)
    out = call(
        _validate, {"q": q, "k": k, "v": v, "sink": s_aux, "attn_mask": position_bias, **masks}, options
    )[0]
    return out if len(out) == len(q) else out.view(*q.shape[:3], v.shape[3]), None


def _refuse_what_is_not_fused(extras: dict[str, Any]) -> None:
    for name in ("output_attentions", *_REFUSED):
        if extras.get(name) is not None and extras[name] is not False:
            raise NotImplementedError(f"{name} cannot be fused: use attn_implementation='eager' for it")


def _masks(
    mask: Tensor | None,
    bias: Tensor | None,
    q: Tensor,
    keys: int,
    module: torch.nn.Module,
    extras: dict[str, Any],
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The band, and the other tensors that say which keys a query sees."""
    batch, queries, heads, _ = q.shape
    packed = {"cu_seqlens_q": extras.get("cu_seq_lens_q"), "cu_seqlens_k": extras.get("cu_seq_lens_k")}
    if mask is None:  # the model does not call the mask function, so do what a flash kernel would
        is_causal, window = extras.get("is_causal"), extras.get("sliding_window")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        return checks.check_window([window - 1 if window else -1] * 2, is_causal and queries > 1), packed
    if isinstance(mask, BandMask) and mask.shape == (batch, 1, queries, keys):
        if mask.cu_seqlens is None:
            return mask.band, {**packed, "key_mask": mask.padding, "cache_seqlens": mask.lengths}
        if bias is None:
            return mask.band, dict.fromkeys(packed, mask.cu_seqlens)

    mask = mask.dense() if isinstance(mask, BandMask) else mask
    checks.check_companion("attention_mask", mask, q, (torch.bool, *checks.DTYPES))
    scores = (batch, heads, queries, keys)
    mask = checks.check_broadcast("attention_mask", mask[..., :keys], scores, "batch, heads, queries, keys")
    return (UNBOUNDED, UNBOUNDED), {"attn_mask": mask if bias is None else with_bias(mask, bias)}


def _validate(options: Options, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, **tensors: Any) -> OpCall:
    problem = dense_problem(options, **tensors)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return op_for(problem)
    if any(tensors.get(name) is not None for name in ("attn_mask", "key_mask", "cache_seqlens")):
        raise NotImplementedError(
            "cu_seq_lens_q goes with no padding, position bias or static cache: leave it out"
        )
    q, k, v = (x.flatten(0, 1)[None] for x in (problem.q, problem.k, problem.v))
    lengths = problem.lengths._replace(cu_seqlens_q=cu_seqlens_q.int(), cu_seqlens_k=cu_seqlens_k.int())
    return op_for(problem._replace(q=q, k=k, v=v, lengths=lengths))
