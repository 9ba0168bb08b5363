"""Split-KV's combine on a GPU. A warp takes one head of a query, or one strip of a wide head."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.merging import MergedQuery, Merger, each_merged_query, load_split
from attention.kernels.common.signature import merge_parameters
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaMerge
from fused_softmax.blocks import Fragment, FragmentLayout, Tile
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import quotient, remainder, tiles_in
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, program, settled

WARPS = 4
AT_ONCE = 16  # parts whose loads are in flight together
STRIP = FragmentLayout(1, 128, WARP, rows_per_lane=1, row_jump=1, run=1)


def merge(spec: CudaMerge) -> PrimFunc:
    @program(merge_parameters(ON_GPU, spec), {"tl.disable_safe_memory_legalize": True})
    def merge(args: Any) -> None:
        heads = T.meta_var(args.outs.shape[3])
        strips = T.meta_var(tiles_in(args.outs.shape[4], STRIP.cols))
        warps = T.meta_var(args.batch * args.query_workers * heads * strips)
        with T.Kernel(tiles_in(warps, WARPS), threads=WARPS * WARP) as block:
            warp = settled(block * WARPS + T.get_thread_binding() // WARP)
            row, column = settled(quotient(warp, strips)), settled(remainder(warp, strips) * STRIP.cols)
            if warp < warps:
                with each_merged_query(args, spec, quotient(row, heads)) as query:
                    _merge_strip(args, query, settled(remainder(row, heads)), column)

    return merge


@T.macro
def _merge_strip(args: Any, query: MergedQuery, head: Expr, column: Expr) -> None:
    scalar = Fragment(FragmentLayout.contiguous(1, 1, lanes=1))
    out = Fragment(STRIP)
    partials = T.meta_var([Fragment(STRIP) for _ in list(range(AT_ONCE))])
    out.zero()
    state = Merger(scalar)
    for step in T.serial(tiles_in(query.parts, AT_ONCE)):
        splits = T.meta_var([])
        for i, partial in list(enumerate(partials)):
            source = T.meta_var(query.source(settled(T.min(step * AT_ONCE + i, query.parts - 1))))
            partial.load(Tile(args.outs, (*source, head, column)))
            splits.append(load_split(args.lses, source, head))
        for i, partial in list(enumerate(partials)):
            if step * AT_ONCE + i < query.parts:
                weight = state.take(*splits[i])
                state.rescale(out)
                for register in T.unroll(STRIP.registers):  # an empty part's output may be anything
                    out[register] += T.Select(weight[0] == 0, 0.0, weight[0] * partial[register])
    totals = state.finish()
    out.scale_rows(totals.normaliser)
    out.store(Tile(args.out, (*query.target, head, column)))
    if out.leads_its_rows and column == 0:
        args.lse[query.target[0], head, query.target[1]] = totals.lse[0]
