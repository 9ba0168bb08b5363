"""Prepares what one tile's scores read, so that g++ vectorises the loop over them.

It hoists the mods' steps, and transposes a tile of `attn_mask` or `dweights` to match the CPU's S^T.
"""

from collections.abc import Callable
from dataclasses import replace

import tilelang.language as T

from attention.descriptors import OptionalTensor
from attention.kernels.common.hoisting import HoistedMod, Patch, StagedMod
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.cpu.specs import CpuSpec
from attention.kernels.cpu.tile_kinds import TileKinds
from attention.options import ATTN_MASK, DWEIGHTS, QUERY_POSITIONS
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.tiles import call, start_of, whole_vectors
from fused_softmax.blocks.scalars import minimum
from fused_softmax.rows.kernels.cpu.staging import VECTOR
from fused_softmax.runtime.language.tracing import Expr, each_lane, settled, when


def with_mask_tile(spec: CpuSpec, scoring: Scoring, head: Expr, queries: Span, keys: Span) -> Scoring:
    """A `Scoring` that reads what is prepared, and so is valid only for these queries and keys."""
    variant = spec.variant
    kinds = TileKinds.of(scoring, head, queries)
    if kinds:
        scoring = replace(scoring, may_mask=kinds.may_mask(keys))
    if variant.has(ATTN_MASK):
        scoring = replace(scoring, read_mask=_transposed(spec, scoring, ATTN_MASK, head, queries, keys))
    if variant.has(DWEIGHTS):
        scoring = replace(scoring, read_dweights=_transposed(spec, scoring, DWEIGHTS, head, queries, keys))
    if variant.has(QUERY_POSITIONS):
        scoring = replace(scoring, read_position=_positions(spec, scoring, queries))
    if variant.score_mod:
        mod = StagedMod(scoring, variant.score_mod, variant.learned)
        scoring = replace(scoring, hoisted_score_mod=HoistedMod(mod, patch_of(spec, head, queries, keys)))
    if variant.mask_mod:
        mod = StagedMod(scoring, variant.mask_mod)
        patch = patch_of(spec, head, queries, keys)
        patch = replace(
            patch, queries=_if_masked(scoring, patch.queries), keys=_if_masked(scoring, patch.keys)
        )
        scoring = replace(scoring, hoisted_mask_mod=HoistedMod(mod, patch))
    return scoring


def patch_of(spec: CpuSpec, head: Expr, queries: Span, keys: Span) -> Patch:
    """A tile's scores, with the lanes that fill its last vector."""
    counts = whole_vectors(queries.stop - queries.start), keys.stop - keys.start
    corner = ScoreIndex(head, queries.start, keys.start)
    return Patch(corner, settled(counts[0]), settled(counts[1]), capacity=(spec.queries, spec.keys))


def _if_masked(scoring: Scoring, count: Expr) -> Expr:
    """The length of a loop that a tile needs only if it `may_mask`."""
    return settled(T.Select(scoring.may_mask, count, 0))


def _positions(spec: CpuSpec, scoring: Scoring, queries: Span) -> Callable[[ScoreIndex], Expr]:
    """Copies chosen queries' positions, with one for every lane, so that a loop over them is vectorised."""
    positions = T.alloc_local((spec.queries,), "int32")
    with T.serial(spec.queries) as lane:
        row = minimum(queries.start + lane, queries.stop - 1)
        T.buffer_store(positions, scoring.args.query_positions[row], [lane])
    return lambda at: positions[at.query - queries.start]


def _transposed(
    spec: CpuSpec, scoring: Scoring, tensor: OptionalTensor, head: Expr, queries: Span, keys: Span
) -> Callable[[ScoreIndex], Expr]:
    """Copies a tile of a tensor that has an entry per score, and returns the function that reads the copy."""
    mask = getattr(scoring.args, tensor.name)
    staged = T.alloc_local((spec.queries * spec.keys,), "float32")
    origin = T.address_of(scoring.mask_entry(tensor, ScoreIndex(head, queries.start, keys.start)))
    strides = [T.Select(mask.shape[axis] > 1, mask.strides[axis], T.int64(0)) for axis in (2, 3)]
    rows, cols = queries.stop - queries.start, settled(keys.stop - keys.start)
    lines = T.alloc_local((spec.keys, spec.queries), "float32")
    if tensor is ATTN_MASK and spec.variant.dtype_of(tensor) == "bool":  # a whole tile's entries are all true
        with when(T.Not(scoring.may_mask)), T.serial(cols) as column, each_lane(spec.queries) as lane:
            T.buffer_store(lines, 1.0, [column, lane])
        cols = _if_masked(scoring, cols)
    call("stage_tile", start_of(staged), origin, *strides, rows, cols)
    with T.serial(cols) as column, T.unroll(spec.queries // VECTOR) as strip, each_lane(VECTOR) as lane:
        T.buffer_store(
            lines, staged[(strip * cols + column) * VECTOR + lane], [column, strip * VECTOR + lane]
        )
    return lambda at: lines[at.key - keys.start, at.query - queries.start]
