"""Attention forward on tensor cores. A block takes a tile of queries past all the keys that it sees."""

from typing import Any

import tilelang.language as T

from attention.cuda.streams import AsyncStream, TmaStream
from attention.cuda.transfers import Head, assume_aligned, pass_options
from attention.operands import QueryTile, forward_parameters
from attention.specs import CudaForward, tile_width
from fused_softmax.blocks import MmaFragment, OnlineSoftmax, Tile
from fused_softmax.runtime.tracing import PrimFunc, program

FULL_ROWS = T.GemmWarpPolicy.FullRow


def forward(spec: CudaForward) -> PrimFunc:
    dtype, width = spec.variant.dtype, tile_width(spec.dim)

    @program(forward_parameters(spec.variant, spec.dim), pass_options(spec))
    def forward(args: Any) -> None:
        with T.Kernel(QueryTile.count(args, spec.queries), threads=spec.threads) as block:
            assume_aligned(args.out)
            tile = QueryTile.numbered(block, args, spec.variant, spec.queries)
            k, v = [Head(tensor, tile.batch, tile.kv_head, args.k.shape[1]) for tensor in (args.k, args.v)]
            stream = (TmaStream if spec.tma else AsyncStream)(spec, k, v, tile.visible_keys)
            q = T.alloc_shared((spec.queries, width), dtype)
            scores = MmaFragment(spec.queries, spec.keys)
            weights = MmaFragment(spec.queries, spec.keys, dtype)
            out = MmaFragment(spec.queries, width)

            stream.load_queries(Head(args.q, tile.batch, tile.head, tile.rows.stop), tile.rows.start, q)
            out.zero()
            state = OnlineSoftmax(scores, tile.softmax_scale)
            for step in stream.steps():
                T.gemm(
                    q, stream.keys(step), scores.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS
                )
                tile.prepare(scores, stream.span(step))
                values = stream.values(step)
                state.update(scores)
                state.rescale(out)
                scores.copy_to(weights)
                T.gemm(weights.buffer, values, out.buffer, policy=FULL_ROWS)

            totals = state.finish()
            out.scale_rows(totals.normaliser)
            out.store(Tile(q, vector=2))  # by way of shared memory, for whole 16-byte stores
            T.sync_threads()
            Head(args.out, tile.batch, tile.head, tile.rows.stop).store(tile.rows.start, q)
            for slot in out.each_slot():
                if out.leads_its_rows and tile.rows.start + out.row(slot) < tile.rows.stop:
                    args.lse[tile.batch, tile.head, tile.rows.start + out.row(slot)] = totals.lse[slot]

    return forward
