"""Split-KV's combine on the CPU. A task takes all the heads of a query, and of each the parts in turn."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.merging import Merger, each_merged_query, load_split
from attention.kernels.common.signature import merge_parameters
from attention.kernels.cpu.signature import ON_CPU
from attention.kernels.cpu.specs import CpuMerge
from attention.problem import MAX_VALUE_DIM
from fused_softmax.blocks.cpu.rows import Addresses, Rows
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, program


def _row(tensor: Buffer, *index: Expr) -> Addresses:
    return lambda _: T.address_of(tensor[(*index, 0)])


def merge(spec: CpuMerge) -> PrimFunc:
    @program(merge_parameters(ON_CPU, spec))
    def merge(args: Any) -> None:
        heads, dim = T.meta_var(args.outs.shape[3:])
        with Kernel(args.batch * args.query_workers) as task, each_merged_query(args, spec, task) as query:
            out = Rows(1, MAX_VALUE_DIM).first(dim)
            for head in T.serial(heads):
                out.zero()
                state = Merger(out)
                for part in T.serial(query.parts):
                    source = T.meta_var(query.source(part))
                    weight = state.take(*load_split(args.lses, source, head))
                    state.rescale(out)
                    out.add_scaled(_row(args.outs, *source, head), weight)
                totals = state.finish()
                out.store_scaled(_row(args.out, *query.target, head), totals.normaliser)
                args.lse[query.target[0], head, query.target[1]] = totals.lse[0]

    return merge
