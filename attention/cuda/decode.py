"""Attention for a few queries on a GPU: the forward loop, on a group of heads and one split of the keys."""

from typing import Any

import tilelang.language as T

from attention.cuda.forward import attend
from attention.cuda.streams import AsyncStream
from attention.cuda.transfers import assume_aligned, pass_options
from attention.operands.query_tiles import decode_tasks, decode_tile
from attention.operands.signature import decode_parameters
from attention.specs import CudaDecode
from fused_softmax.blocks import Tile
from fused_softmax.runtime.tracing import PrimFunc, program


def decode(spec: CudaDecode) -> PrimFunc:
    @program(decode_parameters(spec), pass_options(spec))
    def decode(args: Any) -> None:
        with T.Kernel(decode_tasks(args, spec.queries), threads=spec.threads) as block:
            assume_aligned(args.outs)
            tile, entry, first = decode_tile(block, args, spec.variant, spec.queries, spec.keys)
            out, state = attend(spec, tile, AsyncStream(spec, tile))
            totals = tile.finish(state, out)
            out.store(Tile(args.outs, (entry, first, 0), vector=2))
            for slot in out.each_slot():
                if out.leads_its_rows and out.row(slot) < tile.count:
                    args.lses[entry, first + out.row(slot)] = totals.lse[slot]

    return decode
