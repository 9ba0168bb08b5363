"""Fits the CPU's forward and backward to its caches: a step's keys to the L1, a task's queries to the L2."""

import math

import torch

from attention.kernels.cpu.specs import Blocking, CpuSpec
from attention.options import DMASK
from attention.plan.cpu.platform import TURNS
from attention.plan.workload import Workload
from attention.problem import LARGEST_TILE
from fused_softmax.runtime.targets import cache_bytes

MIN_KEYS_PER_STEP = 96
_PACKED_STEP = 32  # a packed panel's keys are a multiple of this
_WIDEST_VECTOR = 16  # floats
_FLOAT_BYTES = 4
# The float32 panels that a tile of queries keeps: Q and O, or in the backward dQ, and Q and dO both ways.
_FORWARD_PANELS = 2
_BACKWARD_PANELS = 5


def forward_blocking(work: Workload, spec: CpuSpec) -> Blocking:
    tiles_for_turns = _query_tiles(work, spec) * work.heads // (TURNS * torch.get_num_threads())
    tiles = _tiles_per_task(work, spec, _FORWARD_PANELS, tiles_for_turns)
    return Blocking(tiles_per_task=tiles, keys_per_step=_forward_keys_per_step(work, spec))


def panel_decode_blocking(work: Workload, spec: CpuSpec) -> Blocking:
    return Blocking(tiles_per_task=1, keys_per_step=_forward_keys_per_step(work, spec))


def weights_blocking(work: Workload, spec: CpuSpec) -> Blocking:
    return Blocking(tiles_per_task=1, keys_per_step=_keys_per_step(work, spec))


def _forward_keys_per_step(work: Workload, spec: CpuSpec) -> int:
    """With AMX each step loads and stores O, so it must be long enough to pay for that."""
    return _keys_per_step(work, spec, 2 * _width(work) if spec.instructions == "amx" else 0)


def backward_blocking(work: Workload, spec: CpuSpec, splits: int) -> Blocking:
    attn_mask = work.problem.mask.attn_mask
    if spec.variant.has(DMASK) and attn_mask is not None and attn_mask.shape[2] == 1:
        # Where all the queries share a row of the mask, each split has its own sums for one tile.
        max_tiles = 1
    elif splits > 1 and not work.is_sparse:  # so that each split has a few turns
        max_tiles = _query_tiles(work, spec) // (TURNS * work.batch * splits)
    else:
        max_tiles = spec.max_tiles
    tiles = _tiles_per_task(work, spec, _BACKWARD_PANELS, max_tiles)
    return Blocking(tiles_per_task=tiles, keys_per_step=_keys_per_step(work, spec))


def in_whole_vectors(dim: int) -> int:
    """Returns a head dimension as the kernels' float32 panels and sums pad it."""
    return dim + -dim % _WIDEST_VECTOR


def _keys_per_step(work: Workload, spec: CpuSpec, min_keys: int = 0) -> int:
    """A step's scores take two thirds of the L1. The last bits depend on this, so it ignores the batch."""
    if work.has_blocks:  # a step that crossed from a partial block to a full one would ask `mask_mod` in both
        return LARGEST_TILE
    level1, _ = cache_bytes()
    keys = max(level1 * 2 // 3 // (_FLOAT_BYTES * spec.queries * _twins(work)), MIN_KEYS_PER_STEP, min_keys)
    keys = min(keys, spec.keys, spec.panel_words // _width(work))
    return keys - keys % _PACKED_STEP


def _tiles_per_task(work: Workload, spec: CpuSpec, panels: int, max_tiles: int) -> int:
    """Returns as many tiles of queries as half the L2 holds the `panels` of, up to `max_tiles`."""
    _, level2 = cache_bytes()
    panels *= _twins(work)
    panel_words = min(level2 // 2 // (_FLOAT_BYTES * panels), spec.panel_words)
    tiles = panel_words // (_width(work) * spec.queries)
    return max(min(tiles, max_tiles, spec.max_tiles), 1)


def _query_tiles(work: Workload, spec: CpuSpec) -> int:
    """Returns the tiles of one head's queries, in the whole batch."""
    slots, queries, _, _ = work.q.shape
    return slots * math.ceil(queries / spec.queries)


def _twins(work: Workload) -> int:
    """Returns how many of each tile a kernel has: with tangents, two."""
    return 1 if work.tangents is None else 2


def _width(work: Workload) -> int:
    return in_whole_vectors(max(work.dims))
