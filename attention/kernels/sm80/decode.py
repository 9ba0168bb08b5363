"""Split-KV decode by mma.sync: the forward's main loop, on packed GQA heads and one split of the keys."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.merging import store_split
from attention.kernels.common.query_tiles import QueryTile, decode_tasks, decode_tile
from attention.kernels.common.signature import decode_parameters
from attention.kernels.sm80.forward import attend
from attention.kernels.sm80.streams import KeyStream
from attention.kernels.specs import CudaDecode
from fused_softmax.blocks import Fragment, OnlineSoftmax, Tile
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Expr, PrimFunc, when


def decode(spec: CudaDecode) -> PrimFunc:
    @gpu_program(decode_parameters(spec))
    def decode(args: Any) -> None:
        with T.Kernel(decode_tasks(args, spec.queries), threads=spec.threads) as block:
            tile, entry, first = decode_tile(block, args, spec.variant, spec.queries, spec.keys)
            out, state = attend(spec, tile, KeyStream(spec, tile))
            store_partial(tile, entry, first, out, state, tile.finish(state, out))

    return decode


def store_partial(
    tile: QueryTile, entry: Expr, first: Expr, out: Fragment, state: OnlineSoftmax, totals: Totals
) -> None:
    args = tile.scoring.args
    for results in (args.outs, args.out):
        with when(results.shape[0] > 0):
            out.store(Tile(results, (entry, first, 0), vector=2))
    store_split(args, out, state, totals, entry, first)
