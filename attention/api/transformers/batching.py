"""Continuous batching, as in `generate_batch`: a call is a packed step over transformers' paged cache."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attention.api.flash import flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache

# A step's tensors, beyond those of any model.
STEP_TENSORS = ("block_table", "k_cache", "v_cache", "logits_indices", "logits_processor_args")
# The name depends on transformers' version.
_BLOCK_TABLE_CHECKS = ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available")


def attend_to_cache(
    layer: int, q: Tensor, k: Tensor, v: Tensor, step: dict[str, Any], **options: Any
) -> Tensor:
    """Takes (1, heads, tokens, dim) tensors and the model's inputs, and returns (1, tokens, heads, dim)."""
    # In later versions, the model has done this. It puts the layer's own entries in `step`.
    if "cache" in step:
        k, v = step["cache"].update(k, v, layer, step)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    window = step.get("sliding_window")
    queries, keys = step["cu_seq_lens_q"], step["cu_seq_lens_k"]
    options |= dict(
        causal=True, window_size=(window - 1 if window else -1, 0), max_seqlen_q=step["max_length_q"]
    )
    if step.get("block_table") is None:  # the cache has taken the new tokens, and gathered all the keys
        return flash_attn_varlen_func(q, k, v, queries, keys, seqused_k=keys.diff(), **options)[None]
    options |= dict(cu_seqlens_q=queries, cu_seqlens_k_new=queries, cache_seqlens=(keys - queries).diff())
    caches = step["k_cache"], step["v_cache"]
    return flash_attn_with_kvcache(q, *caches, k, v, block_table=step["block_table"], **options)[None]


def allow_continuous_batching(name: str) -> None:
    """transformers knows by their names which implementations need no mask and take a block table."""
    from transformers.generation.continuous_batching import continuous_api, initialization

    is_flash = initialization.is_flash_attention_requested

    def is_flash_or_ours(
        config: Any = None, requested_attention_implementation: Any = None, **more: Any
    ) -> bool:
        requested = requested_attention_implementation if config is None else config._attn_implementation
        if requested == name and not more:
            return True
        return is_flash(config, requested_attention_implementation, **more)

    def unless_ours(check: Callable[..., None], config: Any, *arguments: Any, **options: Any) -> None:
        kinds = map(
            initialization.ATTN_TYPE_TO_ALLOCATOR.get, initialization.group_layers_by_attn_type(config)
        )
        if config._attn_implementation != name or not all(kind.supports_block_table for kind in kinds):
            check(config, *arguments, **options)

    continuous_api.is_flash_attention_requested = is_flash_or_ours
    initialization.is_flash_attention_requested = is_flash_or_ours
    for check in vars(initialization).keys() & _BLOCK_TABLE_CHECKS:
        setattr(initialization, check, functools.partial(unless_ours, getattr(initialization, check)))
