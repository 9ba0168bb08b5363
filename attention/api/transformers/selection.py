"""Models with an indexer, which chooses each query's keys: from its indices to the sparse kernels."""

from typing import Any

import torch
from torch import Tensor

from attention.api.transformers.lazy_mask import LazyMask
from attention.problem import with_bias

# The dense kernel reads a key once for a tile of queries, and the sparse one once for each query's group of
# heads. So from this many queries, a sparse score costs as much as several dense ones under a mask.
_MIN_DENSE_QUERIES = 64
# How many, where each head has its own keys. The CPU's lies between the ratios of a forward pass and of
# training. A GPU's is an estimate, from the bytes that one kernel gathers and the FLOPs of the other.
_SPARSE_COST_ON_CPU = 16
_SPARSE_COST_ON_GPU = 64
_MIN_SPARSE_COST = 2  # however many heads share the keys


class SelectionMask(LazyMask):
    """The mask that keeps the keys that an indexer has chosen."""

    topk_indices: Tensor  # (batch, queries, chosen), or (batch, heads, queries, chosen)

    def __init__(self, shape: Any, dtype: torch.dtype, indices: Tensor) -> None:
        self.topk_indices = indices

    def keeps(self) -> Tensor:
        return _keeps(_per_head(self.topk_indices, self.shape[3]), self.shape[3])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SelectionMask({tuple(self.shape)}, {self.topk_indices.shape[-1]} chosen)"

    # torch.compile needs these two.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["topk_indices"], self.dtype

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], dtype: torch.dtype, shape: Any, strides: Any
    ) -> "SelectionMask":
        return SelectionMask(shape, dtype, tensors["topk_indices"])


def selection_mask(topk_indices: Tensor, query_states: Tensor, kv_length: int) -> SelectionMask:
    """Stands in for `build_attention_mask_from_topk`, whose mask has an element for each query and key."""
    batch, _, queries, _ = query_states.shape
    heads = topk_indices.shape[1] if topk_indices.dim() == 4 else 1
    return SelectionMask((batch, heads, queries, kv_length), query_states.dtype, topk_indices)


def keys_of_blocks(module: Any, blocks: Tensor, counts: Tensor | None, positions: Tensor | None) -> Tensor:
    """From MiniMax M3's (batch, kv_heads, queries, chosen) blocks to their keys, with -1 for hidden ones.

    A block may hold padding, and keys after the query's place in the cache, which `positions` has. `counts`
    is the model's running count of real tokens, after as many negative entries as a static cache has room.
    """
    if counts is None or counts.dim() != 2 or positions is None:
        raise NotImplementedError(
            "block_indices came without the model's padding, as MiniMax M3 of transformers 5.27 has it: load "
            "that model with attn_implementation='fused_softmax', and any other with 'eager'"
        )
    size = module.indexer.block_size
    keys = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
    is_token = counts.diff() > 0
    places = (keys.flatten(1) - counts[:, :1]).clamp(0, is_token.shape[1] - 1)
    is_seen = is_token.gather(1, places).view_as(keys) & (keys <= positions[:, None])
    return torch.where(is_seen, keys, -1)


def chosen_keys(
    mask: Tensor | None, indices: Tensor | None, keys: int
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the (batch, heads or 1, queries, chosen) indices, if any, and the mask if it says more."""
    # Kolibri 1.1 passes the mask alone.
    if isinstance(mask, SelectionMask) and (indices is None or indices is mask.topk_indices):
        return _per_head(mask.topk_indices, keys), None
    return None if indices is None else _per_head(indices, keys), mask


def suits_sparse_kernels(indices: Tensor, q: Tensor, k: Tensor) -> bool:
    """Whether the sparse kernels take these indices, and should be faster than dense ones under a mask."""
    _, queries, heads, _ = q.shape
    _, keys, kv_heads, _ = k.shape
    if indices.shape[1] != 1 and indices.shape[1] != kv_heads:
        return False
    if queries < _MIN_DENSE_QUERIES:
        return True
    ungrouped_cost = _SPARSE_COST_ON_GPU if q.is_cuda else _SPARSE_COST_ON_CPU
    cost = max(ungrouped_cost * kv_heads // heads, _MIN_SPARSE_COST)
    return cost * indices.shape[3] < keys


def dense_mask(indices: Tensor, further: Tensor | None, heads: int, keys: int) -> Tensor:
    """The mask that keeps the chosen keys, as far as the `further` mask does."""
    keeps = _keeps(indices, keys)
    if keeps.shape[1] != 1:
        keeps = keeps.repeat_interleave(heads // keeps.shape[1], 1)
    if further is None:
        return keeps
    further = further.keeps() if isinstance(further, LazyMask) else further[..., :keys]
    return with_bias(keeps, further) if further.is_floating_point() else keeps & further


def _per_head(indices: Tensor, keys: int) -> Tensor:
    """Gives a model's indices an axis of heads. In transformers, an index past the keys names none."""
    indices = torch.where(indices < keys, indices, -1)
    return indices if indices.dim() == 4 else indices[:, None]


def _keeps(indices: Tensor, keys: int) -> Tensor:
    with_spare = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool)
    return with_spare.scatter_(3, torch.where(indices < 0, keys, indices).long(), True)[..., :keys]
