"""Attention forward on tensor cores. A block takes a tile of queries past all the keys that it sees."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.signature import forward_parameters
from attention.kernels.sm80.streams import KeyStream
from attention.kernels.sm80.transfers import PASS_OPTIONS, assume_aligned, shared_tile, store
from attention.kernels.specs import CudaForward, CudaSpec, tile_width
from fused_softmax.blocks import MmaFragment, OnlineSoftmax, Tile
from fused_softmax.runtime.tracing import PrimFunc, program

FULL_ROWS = T.GemmWarpPolicy.FullRow


@T.macro
def attend(spec: CudaSpec, tile: QueryTile, stream: KeyStream) -> tuple[MmaFragment, OnlineSoftmax]:
    scores = MmaFragment(spec.queries, spec.keys)
    weights = MmaFragment(spec.queries, spec.keys, spec.variant.dtype)
    out = MmaFragment(spec.queries, tile_width(spec.value_dim))

    stream.start()
    out.zero()
    state = OnlineSoftmax(scores, tile.scoring.softmax_scale)
    for step in T.serial(stream.count):
        T.gemm(
            stream.q, stream.keys(step), scores.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS
        )
        tile.score(scores, stream.span(step), step)
        values = stream.values(step)
        state.update(scores)
        state.rescale(out)
        tile.drop_out(scores, stream.span(step))
        scores.copy_to(weights)
        T.gemm(weights.buffer, values, out.buffer, policy=FULL_ROWS)
    return out, state


def forward(spec: CudaForward) -> PrimFunc:
    @program(forward_parameters(spec), PASS_OPTIONS)
    def forward(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.threads) as block:
            assume_aligned(args.out)
            tile = forward_tile(block, args, spec.variant, spec.queries)
            stream = KeyStream(spec, tile)
            out, state = attend(spec, tile, stream)
            totals = tile.finish(state, out)

            # By way of shared memory, for whole 16-byte stores.
            fits_q = tile_width(spec.value_dim) <= tile_width(spec.dim)
            staged = stream.q if fits_q else shared_tile(spec, spec.queries, spec.value_dim)
            T.sync_threads()
            out.store(Tile(staged, vector=2))
            T.sync_threads()
            store(staged, args.out, tile.rows)
            tile.store_totals(out, state, totals)

    return forward
