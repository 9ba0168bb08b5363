"""Attention forward by mma.sync. A block has one tile of queries, and loops over the keys that it sees.

Each warp has 16 or 32 whole rows of S and O, so the softmax needs no shared memory, and P stays in registers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import poison_if_bad
from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.gpu.diagonals import score
from attention.kernels.gpu.mask_entries import KEY_AXIS, reading_along
from attention.kernels.gpu.signature import signature
from attention.kernels.gpu.specs import tile_width
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm80.operands import (
    OWN_MEMORY,
    allocate,
    as_operand,
    gemm_for,
    held_in_registers,
)
from attention.kernels.sm80.specs import MmaForward, StreamingSpec, TileShape
from attention.kernels.sm80.streams import KeyStream
from fused_softmax.blocks import Fragment, FragmentLayout, MmaFragment, OnlineSoftmax, SharedTile, wait_loads
from fused_softmax.blocks.conditional_softmax import ConditionalSoftmax
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.packed_fragment import PackedFragment
from fused_softmax.runtime.language.inline_ptx import opaque
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, when

Multiply = Callable[[SharedTile | PackedFragment, SharedTile], None]  # of Q and K


def forward(spec: MmaForward) -> PrimFunc:
    @gpu_program(signature(spec).forward(), OWN_MEMORY)
    def forward(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.threads) as block:
            tile = forward_tile(block, args, spec.variant, spec.queries)
            out, state, totals = attend(spec, tile)
            store_rows(out, args.out, tile.rows)
            tile.store_lse(out, state, totals)

    return forward


def attend(spec: StreamingSpec, tile: QueryTile) -> tuple[MmaFragment, OnlineSoftmax, Totals]:
    """The main loop, and the softmax's epilogue. Returns the normalised O."""
    tile = replace(tile, scoring=reading_along(KEY_AXIS, tile.scoring))
    stream = KeyStream(spec, tile)
    s, multiply = _scores(spec) if spec.tiles.s is None else _wide_scores(spec, spec.tiles.s)
    out = MmaFragment(spec.queries, tile_width(spec.value_dim))
    state = _softmax(spec, s, tile.scoring.softmax_scale)
    out.zero()
    scored = _without_hoisted_masks(tile) if spec.has_tall_warps else tile

    with when(stream.count > 0):
        stream.start()
        q: SharedTile | PackedFragment = stream.q
        if spec.holds_q:
            wait_loads()
            q = held_in_registers(stream.q, stream.q.extent[1], s)

        def step(number: Expr, keys: SharedTile, arrived_values: Callable[[], SharedTile]) -> None:
            multiply(q, keys)
            score(scored, s, stream.span(number), number)
            values = arrived_values()
            state.update(s)
            state.rescale(out)
            tile.apply_dropout(s, stream.span(number))
            gemm_for(spec)(out, as_operand(s, spec.variant.dtype), values)

        stream.run(step)
    poison_if_bad(tile, state)
    pending = state.finalise_max() if isinstance(state, ConditionalSoftmax) else None
    return out, state, tile.finish(state, out, pending)


def _without_hoisted_masks(tile: QueryTile) -> QueryTile:
    """NVRTC would keep the mask's bounds in two registers per row, though few steps need them."""
    return replace(tile, position=lambda row: opaque(tile.position(row)))


def _softmax(spec: StreamingSpec, s: Fragment, scale: Expr) -> OnlineSoftmax:
    """The conditional softmax rounds an exponent a little more, which only a 16-bit P hides."""
    if spec.variant.dtype == "float32":
        return OnlineSoftmax(s, scale)
    return ConditionalSoftmax(s, scale, saves_registers=spec.has_tall_warps)


def _wide_scores(spec: StreamingSpec, exchanged: TileShape) -> tuple[Fragment, Multiply]:
    """Warps that share rows of O each compute a strip of S. They exchange it, and all repeat the softmax."""
    strips = MmaFragment(spec.queries, spec.keys)
    shared = allocate(exchanged)
    s = Fragment(FragmentLayout.tensor_core(spec.queries, spec.keys, strips.layout.lanes))

    def multiply(q: SharedTile | PackedFragment, k: SharedTile) -> None:
        gemm_for(spec)(strips, q, k, transpose_b=True, clear=True)
        strips.store(shared)
        T.evaluate(T.sync_threads())
        s.load(shared)

    return s, multiply


def _scores(spec: StreamingSpec) -> tuple[Fragment, Multiply]:
    """S, and the function that fills it with Q K^T."""
    s = MmaFragment(spec.queries, spec.keys)
    return s, partial(gemm_for(spec), s, transpose_b=True, clear=True)
