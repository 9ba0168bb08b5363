"""Attention forward by mma.sync. A block has one tile of queries, and loops over the keys that it sees."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.signature import forward_parameters
from attention.kernels.sm80.streams import KeyStream, gemm_for, head_tile
from attention.kernels.specs import CudaForward, CudaSpec, tile_width
from fused_softmax.blocks import MmaFragment, OnlineSoftmax
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import PrimFunc


@T.macro
def attend(spec: CudaSpec, tile: QueryTile, stream: KeyStream) -> tuple[MmaFragment, OnlineSoftmax]:
    gemm = T.meta_var(gemm_for(spec))
    s = MmaFragment(spec.queries, spec.keys)
    p = MmaFragment(spec.queries, spec.keys, spec.variant.dtype)
    out = MmaFragment(spec.queries, tile_width(spec.value_dim))

    stream.start()
    out.zero()
    state = OnlineSoftmax(s, tile.scoring.softmax_scale)
    for step in T.serial(stream.count):
        gemm(s, stream.q, stream.keys(step), transpose_b=True, clear=True)
        tile.score(s, stream.span(step), step)
        values = stream.values(step)
        state.update(s)
        state.rescale(out)
        tile.apply_dropout(s, stream.span(step))
        s.copy_to(p)
        gemm(out, p, values)
    return out, state


def forward(spec: CudaForward) -> PrimFunc:
    @gpu_program(forward_parameters(spec))
    def forward(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.threads) as block:
            tile = forward_tile(block, args, spec.variant, spec.queries)
            stream = KeyStream(spec, tile)
            out, state = attend(spec, tile, stream)
            totals = tile.finish(state, out)

            # The epilogue goes through shared memory, for 16-byte stores.
            fits_q = tile_width(spec.value_dim) <= tile_width(spec.dim)
            staged = stream.q if fits_q else head_tile(spec, spec.queries, spec.value_dim)
            T.sync_threads()
            out.store(staged)
            T.sync_threads()
            staged.store(tile.rows.of(args.out))
            tile.store_lse(out, state, totals)

    return forward
