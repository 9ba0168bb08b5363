"""Split-KV decode on the CPU. A few queries cannot fill a vector, so vectors run along dims and keys."""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.merging import store_split
from attention.kernels.common.query_tiles import decode_tasks, decode_tile, kv_heads_per_task
from attention.kernels.common.signature import decode_parameters
from attention.kernels.cpu.steps import gather, keys_of_step, steps_over
from attention.kernels.specs import CpuDecode
from attention.problem import MAX_HEAD_DIM
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.cpu.panels import PREFETCH_ROWS, Packer, add_weighted_rows, dot_rows
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program


def decode(spec: CpuDecode) -> PrimFunc:
    pack = Packer(spec.paired, MAX_HEAD_DIM)

    @program(decode_parameters(spec))
    def decode(args: Any) -> None:
        with Kernel(decode_tasks(args, spec.queries)) as task:
            tile, entry, first = decode_tile(task, args, spec.variant, spec.queries, spec.keys)
            heads = kv_heads_per_task(args)
            scratch = Rows(spec.queries, spec.keys, tile.count)
            out = Rows(spec.queries, MAX_HEAD_DIM, tile.count).first(args.v.shape[3])

            q = pack.along_rows(gather(args.q, tile.rows, spec.queries))
            out.zero()
            state = OnlineSoftmax(scratch, tile.scoring.softmax_scale)
            for step in steps_over(tile.keys, spec.keys):
                keys = keys_of_step(tile.keys, step, spec.keys)
                scores = scratch.first(keys.stop - keys.start)
                rows = tile.key_rows(Span(keys.start, minimum(keys.stop + PREFETCH_ROWS, tile.keys.stop)))
                k, v = [gather(tensor, rows, spec.keys + PREFETCH_ROWS) for tensor in (args.k, args.v)]
                dot_rows(q, k, heads, into=scores)
                tile.score(scores, keys, step)
                state.update(scores)
                state.rescale(out)
                add_weighted_rows(scores, v, heads, into=out)

            store_split(args, out, state, tile.finish(state, out), entry, first)
            for results in [args.outs, args.out]:
                if results.shape[0] > 0:
                    out.store_scaled(partial(_row, results, entry, first), out.row_values(1.0))

    return decode


def _row(results: Buffer, entry: Expr, first: Expr, slot: Expr) -> Expr:
    return T.address_of(results[entry, first + slot, 0])
