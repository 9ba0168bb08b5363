"""Merges split-KV results on the CPU, by an online softmax whose scores are their LSEs."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.signature import merge_parameters
from attention.kernels.specs import CpuMerge
from attention.problem import MAX_HEAD_DIM
from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.cpu.panels import WIDEST_VECTOR
from fused_softmax.blocks.cpu.rows import Addresses, Rows
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program


def _row(tensor: Buffer, *index: Expr) -> Addresses:
    return lambda _: T.address_of(tensor[(*index, 0)])


def merge(spec: CpuMerge) -> PrimFunc:
    @program(merge_parameters(spec.dtype, spec.out_dtype, on_cpu=True))
    def merge(args: Any) -> None:
        parts, batch, queries, heads, dim = T.meta_var(args.outs.shape)
        with Kernel(batch * queries) as task:
            b, query = quotient(task, queries), remainder(task, queries)
            score, out = Rows(1, WIDEST_VECTOR).first(1), Rows(1, MAX_HEAD_DIM).first(dim)
            for head in T.serial(heads):
                out.zero()
                state = OnlineSoftmax(score)
                for part in T.serial(parts):
                    score.buffer[0, 0] = args.lses[part, b, head, query]
                    state.update(score)
                    state.rescale(out)
                    out.add_scaled(
                        _row(args.outs, part, b, query, head), score.row_values(score.buffer[0, 0])
                    )
                totals = state.finish()
                out.store_scaled(_row(args.out, b, query, head), totals.normaliser)
                args.lse[b, head, query] = totals.lse[0]

    return merge
