"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from attention.api import checks
from attention.api.arguments import NEVER_DECODE, Options, dense_problem, named_sink, op_for
from attention.api.sdpa import NAMES
from attention.api.serving import one_of
from attention.api.sparse import with_indices
from attention.api.transformers import selection
from attention.api.transformers.band_mask import BandMask
from attention.api.transformers.batching import STEP_TENSORS, attend_to_cache
from attention.api.transformers.lazy_mask import LazyMask
from attention.api.transformers.packing import sequences_of, unmasked_sequences
from attention.api.transformers.recording import wants_weights
from attention.api.weights import attend_with_weights
from attention.mods.tracing import Mod
from attention.options import DTYPES, UNBOUNDED
from attention.plan.growth import KEY_GROWTH
from attention.problem import with_bias
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

# Tensors that models hand down to every layer, and that have no part in attention itself.
_PASSED_ALONG = {
    *("position_ids", "cache_position", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "input_ids", "inputs_embeds"),
    *("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
    *("pixel_values", "pixel_values_videos", "image_sizes", "image_grid_thw", "video_grid_thw"),
    *("original_sizes", "reshaped_input_sizes", "input_features"),
}
_REFUSED = ("head_mask", "block_table")  # tensors or not
# BridgeTower's cross-modal layers say that they are causal and are not. As a decoder, this class gets a mask.
_NOT_CAUSAL = ("BridgeTowerSelfAttention",)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    token_counts: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, seq, dim) tensors, and returns (batch, seq, heads, dim), and any weights.

    `s_aux` has a sink per head, and `sinks` one per query, as (batch, heads, queries, 1).
    """
    if block_indices is not None:
        indices = selection.keys_of_blocks(module, block_indices, token_counts, extras.get("cache_position"))
    indices, attention_mask = selection.chosen_keys(attention_mask, indices, key.shape[2])
    needs_weights = wants_weights(module, extras)
    if "read_index" in extras:
        if needs_weights:
            raise NotImplementedError("output_attentions goes with no paged cache: use generate for it")
        unpaged = {"position_bias": position_bias, "sinks": sinks, "indices": indices}
        _refuse_what_is_not_fused(unpaged | {n: x for n, x in extras.items() if n not in STEP_TENSORS})
        scores = dict(softmax_scale=scaling, softcap=softcap or 0.0, learnable_sink=s_aux)
        return attend_to_cache(module.layer_idx, query, key, value, extras, **scores), None
    _refuse_what_is_not_fused(extras)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    batch = q.shape[0]
    if not batch == k.shape[0] == v.shape[0]:  # learned queries may serve the whole batch
        batch = max(batch, k.shape[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    options = Options(scaling, softcap=softcap or 0.0, dropout_p=dropout, names=NAMES)
    tensors = {"q": q, "k": k, "v": v, **named_sink(_sink(s_aux, sinks))}
    if indices is not None:  # they account for causality, padding and packed sequences
        reads_positions = attention_mask is not None or position_bias is not None or dropout > 0
        if not (reads_positions or needs_weights) and selection.suits_sparse_kernels(indices, q, k):
            return call(_validate_sparse, tensors | {"indices": indices.transpose(1, 2)}, options)[0], None
        attention_mask = selection.dense_mask(indices, attention_mask, q.shape[2], k.shape[1])

    band, masks = _masks(attention_mask, position_bias, q, k.shape[1], module, extras)
    options = options._replace(band=band)
    tensors |= {"attn_mask": position_bias, **masks}
    may_be_packed = getattr(attention_mask, "packing", None) is not None
    if may_be_packed and tensors.get("cu_seqlens_q") is None and _is_causal(module, extras):
        sequences, cu_seqlens = unmasked_sequences(attention_mask, extras.get("position_ids"))
        if cu_seqlens is not None and tensors["attn_mask"] is None:
            tensors |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), cu_seqlens)
        elif sequences is not None:
            options = options._replace(mask_mod=_same_sequence(sequences, sequences))
    if _is_packed_and_masked(tensors) or (needs_weights and _is_packed_without_cache(tensors)):
        numbers = (sequences_of(tensors.pop(f"cu_seqlens_{side}"), *q.shape[:2]) for side in ("q", "k"))
        options = options._replace(mask_mod=_same_sequence(*numbers))
    if needs_weights:
        return _with_weights(options, **tensors)
    out = call(_validate, tensors, options, growth=KEY_GROWTH)[0]
    if out.shape[0] != batch:  # packed sequences come back as one row
        out = out.view(*q.shape[:3], v.shape[3])
    return out, None


def _sink(per_head: Tensor | None, per_query: Tensor | None) -> Tensor | None:
    return one_of("s_aux", per_head, "sinks", None if per_query is None else per_query.squeeze(-1))


def _same_sequence(of_query: Tensor, of_key: Tensor) -> Mod:
    """Keeps packed sequences apart, from each token's (batch, tokens) sequence number."""
    return lambda batch, head, query, key: of_query[batch, query] == of_key[batch, key]


def _is_packed_and_masked(tensors: dict[str, Any]) -> bool:
    """Whether packed sequences come with padding or a position bias, which count keys from the row's start.

    Inside a graph, this includes an `attention_mask` of all ones, since nothing may look at it.
    """
    is_masked = any(tensors.get(name) is not None for name in ("key_mask", "attn_mask"))
    return is_masked and _is_packed_without_cache(tensors)


def _is_packed_without_cache(tensors: dict[str, Any]) -> bool:
    """Whether there are packed sequences that a `mask_mod` can keep apart, in the batch's own rows."""
    given = {name for name, tensor in tensors.items() if tensor is not None}
    if not {"cu_seqlens_q", "cu_seqlens_k"} <= given:
        return False
    return "cache_seqlens" not in given and tensors["q"].shape[1] == tensors["k"].shape[1]


def _refuse_what_is_not_fused(extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if name in _REFUSED and value is not None and value is not False:
            raise NotImplementedError(f"{name} cannot be fused: use attn_implementation='eager' for it")
        if isinstance(value, Tensor) and name not in _PASSED_ALONG:
            raise NotImplementedError(
                f"attention got the tensor {name}, which it does not know: leave it out of the model's "
                "inputs, or if the model needs it use attn_implementation='eager'"
            )


def _is_causal(module: torch.nn.Module, extras: dict[str, Any]) -> bool:
    """Of transformers' own modules, only encoders' do not say. For others, the default is that of `sdpa`."""
    if extras.get("is_causal") is not None:
        return extras["is_causal"]
    if type(module).__name__ in _NOT_CAUSAL:
        return False
    return getattr(module, "is_causal", not type(module).__module__.startswith("transformers.models."))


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
        is_causal = _is_causal(module, extras)
        window = extras.get("sliding_window")
        return checks.check_window([window - 1 if window else -1] * 2, is_causal and queries > 1), packed
    if isinstance(mask, BandMask) and mask.shape == (batch, 1, queries, keys):
        if mask.cu_seqlens is None:
            return mask.band, {**packed, "key_mask": mask.padding, "cache_seqlens": mask.lengths}
        if bias is None:
            return mask.band, dict.fromkeys(packed, mask.cu_seqlens)

    mask = mask.dense() if isinstance(mask, LazyMask) else mask
    checks.check_companion("attention_mask", mask, q, (torch.bool, *DTYPES))
    scores = (batch, heads, queries, keys)
    mask = checks.check_broadcast("attention_mask", mask[..., :keys], scores, "batch, heads, queries, keys")
    return (UNBOUNDED, UNBOUNDED), {"attn_mask": mask if bias is None else with_bias(mask, bias)}


def _with_weights(
    options: Options, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, **tensors: Any
) -> tuple[Tensor, Tensor]:
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        raise NotImplementedError(
            "output_attentions goes with cu_seq_lens_q only without a cache: leave one out"
        )
    return attend_with_weights(dense_problem(options, **tensors))


def _validate_sparse(options: Options, indices: Tensor, **tensors: Any) -> OpCall:
    return op_for(with_indices(dense_problem(options, **tensors), indices))


def _validate(options: Options, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, **tensors: Any) -> OpCall:
    problem = dense_problem(options, **tensors)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return op_for(problem)
    if any(tensors.get(name) is not None for name in ("attn_mask", "key_mask", "cache_seqlens")):
        raise NotImplementedError(
            "cu_seq_lens_q goes with no static cache, and no cache with padding or a bias: leave it out"
        )
    q, k, v = (x.flatten(0, 1)[None] for x in (problem.q, problem.k, problem.v))
    lengths = problem.lengths._replace(cu_seqlens_q=cu_seqlens_q.int(), cu_seqlens_k=cu_seqlens_k.int())
    score = problem.score
    if score.token_sink is not None:
        score = score._replace(token_sink=score.token_sink.transpose(0, 1).flatten(1)[None])
    return op_for(problem._replace(q=q, k=k, v=v, lengths=lengths, score=score), num_splits=NEVER_DECODE)
