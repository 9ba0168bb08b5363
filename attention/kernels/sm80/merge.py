"""Split-KV's combine on a GPU, a warp to a row."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.merging import Merger, load_split
from attention.kernels.common.signature import merge_parameters
from attention.kernels.specs import CudaMerge
from attention.problem import MAX_HEAD_DIM
from fused_softmax.blocks import Fragment, FragmentLayout, Tile
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import quotient, remainder, tiles_in
from fused_softmax.runtime.tracing import PrimFunc, program, settled

WARPS = 4
AT_ONCE = 8  # parts whose loads are in flight together
ROW = FragmentLayout(1, MAX_HEAD_DIM, WARP, rows_per_lane=1, row_jump=1, run=1)


def merge(spec: CudaMerge) -> PrimFunc:
    @program(
        merge_parameters(spec.dtype, spec.out_dtype, on_cpu=False), {"tl.disable_safe_memory_legalize": True}
    )
    def merge(args: Any) -> None:
        parts, batch, queries, heads, _dim = T.meta_var(args.outs.shape)
        with T.Kernel(tiles_in(batch * queries * heads, WARPS), threads=WARPS * WARP) as block:
            row = block * WARPS + T.get_thread_binding() // WARP
            token, head = quotient(row, heads), settled(remainder(row, heads))
            b, query = settled(quotient(token, queries)), settled(remainder(token, queries))
            scalar, out = Fragment(FragmentLayout.contiguous(1, 1, lanes=1)), Fragment(ROW)
            partials = T.meta_var([Fragment(ROW) for _ in list(range(AT_ONCE))])
            if b < batch:
                out.zero()
                state = Merger(scalar)
                for step in T.serial(tiles_in(parts, AT_ONCE)):
                    splits = T.meta_var([])
                    for i, partial in list(enumerate(partials)):
                        part = settled(T.min(step * AT_ONCE + i, parts - 1))
                        partial.load(Tile(args.outs, (part, b, query, head, 0)))
                        splits.append(load_split(args.lses, part, b, head, query))
                    for i, partial in list(enumerate(partials)):
                        if step * AT_ONCE + i < parts:
                            weight = state.take(*splits[i])
                            state.rescale(out)
                            for register in T.unroll(ROW.registers):  # an empty part's output may be anything
                                out[register] += T.Select(weight[0] == 0, 0.0, weight[0] * partial[register])
                totals = state.finish()
                out.scale_rows(totals.normaliser)
                out.store(Tile(args.out, (b, query, head, 0)))
                if out.leads_its_rows:
                    args.lse[b, head, query] = totals.lse[0]

    return merge
