"""Attention forward on the CPU. Scores are computed transposed, so that each query has a SIMD lane."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.operands import QueryTile, forward_parameters
from attention.problem import MAX_HEAD_DIM
from attention.specs import CpuForward
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.scalars import minimum, quotient
from fused_softmax.cpu.columns import Columns
from fused_softmax.cpu.panels import Packer, TensorRows, multiply, panel_of, rows_of, unpack_columns
from fused_softmax.cpu.tiles import stored_as
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program, settled


def head_rows(tensor: Buffer, batch: Expr, rows: Span, head: Expr, capacity: int) -> TensorRows:
    return rows_of(tensor, lambda i: (batch, rows.start + i, head), rows.stop - rows.start, capacity)


def forward(spec: CpuForward) -> PrimFunc:
    pack, dim = Packer(spec.paired, MAX_HEAD_DIM), T.dynamic("dim", "int32")

    @program(forward_parameters(spec.variant, dim, stored_as))
    def forward(args: Any) -> None:
        with Kernel(QueryTile.count(args, spec.queries)) as task:
            tile = QueryTile.numbered(task, args, spec.variant, spec.queries)
            batch, head, kv_head = tile.batch, tile.head, tile.kv_head
            scratch = Columns(spec.queries, spec.keys)
            out = Columns(spec.queries, MAX_HEAD_DIM).first(dim)

            q = pack.as_columns(head_rows(args.q, batch, tile.rows, head, spec.queries))
            out.zero()
            state = OnlineSoftmax(scratch, tile.softmax_scale)
            start, stop = settled(tile.visible_keys.start), settled(tile.visible_keys.stop)
            for step in T.serial(quotient(stop - start + spec.keys - 1, spec.keys)):
                keys = Span(start + step * spec.keys, minimum(start + (step + 1) * spec.keys, stop))
                scores = scratch.first(keys.stop - keys.start)
                k = pack.along_rows(head_rows(args.k, batch, keys, kv_head, spec.keys))
                multiply(k, q, into=panel_of(scores))
                tile.prepare(scores, keys)
                state.update(scores)
                state.rescale(out)
                v = pack.across_rows(head_rows(args.v, batch, keys, kv_head, spec.keys))
                multiply(v.t, pack.across_lines(scores), into=panel_of(out), accumulate=True)

            totals = state.finish()
            out.scale_rows(totals.normaliser)
            unpack_columns(out, into=head_rows(args.out, batch, tile.rows, head, spec.queries))
            for slot in T.serial(tile.rows.stop - tile.rows.start):
                args.lse[batch, head, tile.rows.start + slot] = totals.lse[slot]

    return forward
