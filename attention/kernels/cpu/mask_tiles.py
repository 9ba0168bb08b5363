"""Transposes a tile of `attn_mask` or `dweights` to match the CPU's S^T. In place, it would need gathers."""

from collections.abc import Callable
from dataclasses import replace

import tilelang.language as T

from attention.descriptors import OptionalTensor
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.cpu.specs import CpuSpec
from attention.options import ATTN_MASK, DWEIGHTS, QUERY_POSITIONS
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.blocks.scalars import minimum
from fused_softmax.rows.kernels.cpu.staging import VECTOR
from fused_softmax.runtime.language.tracing import Expr, each_lane, settled


def with_mask_tile(spec: CpuSpec, scoring: Scoring, head: Expr, queries: Span, keys: Span) -> Scoring:
    """A `Scoring` that reads the transposed copies, and so is valid only for these queries and keys."""
    if spec.variant.has(ATTN_MASK):
        scoring = replace(scoring, read_mask=_transposed(spec, scoring, ATTN_MASK, head, queries, keys))
    if spec.variant.has(DWEIGHTS):
        scoring = replace(scoring, read_dweights=_transposed(spec, scoring, DWEIGHTS, head, queries, keys))
    if spec.variant.has(QUERY_POSITIONS):
        scoring = replace(scoring, read_position=_positions(spec, scoring, queries))
    return scoring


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
    call("stage_tile", start_of(staged), origin, *strides, rows, cols)
    lines = T.alloc_local((spec.keys, spec.queries), "float32")
    with T.serial(cols) as column, T.unroll(spec.queries // VECTOR) as strip, each_lane(VECTOR) as lane:
        T.buffer_store(
            lines, staged[(strip * cols + column) * VECTOR + lane], [column, strip * VECTOR + lane]
        )
    return lambda at: lines[at.key - keys.start, at.query - queries.start]
