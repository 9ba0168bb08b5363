"""Merges split-KV results on the CPU."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.merging import Merger, load_split
from attention.kernels.common.signature import merge_parameters
from attention.kernels.specs import CpuMerge
from attention.problem import MAX_HEAD_DIM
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
            out = Rows(1, MAX_HEAD_DIM).first(dim)
            for head in T.serial(heads):
                out.zero()
                state = Merger(out)
                for part in T.serial(parts):
                    weight = state.take(*load_split(args.lses, part, b, head, query))
                    state.rescale(out)
                    out.add_scaled(_row(args.outs, part, b, query, head), weight)
                totals = state.finish()
                out.store_scaled(_row(args.out, b, query, head), totals.normaliser)
                args.lse[b, head, query] = totals.lse[0]

    return merge
