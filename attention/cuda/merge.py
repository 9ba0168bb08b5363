"""Merges partial results on a GPU, a warp to a row: their LSEs are the scores of one more softmax."""

from typing import Any

import tilelang.language as T

from attention.operands.signature import merge_parameters
from attention.problem import MAX_HEAD_DIM
from attention.specs import CudaMerge
from fused_softmax.blocks import Fragment, FragmentLayout, OnlineSoftmax, Tile
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import quotient, remainder, tiles_in
from fused_softmax.runtime.tracing import PrimFunc, program, settled

WARPS = 4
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
            score, partial, out = (
                Fragment(FragmentLayout.contiguous(1, 1, lanes=1)),
                Fragment(ROW),
                Fragment(ROW),
            )
            if b < batch:
                out.zero()
                state = OnlineSoftmax(score)
                for part in T.serial(parts):
                    partial.load(Tile(args.outs, (part, b, query, head, 0)))
                    score[0] = args.lses[part, b, head, query]
                    state.update(score)
                    state.rescale(out)
                    for register in T.unroll(ROW.registers):  # an empty part's output may be anything
                        out[register] += T.Select(score[0] == 0, 0.0, score[0] * partial[register])
                totals = state.finish()
                out.scale_rows(totals.normaliser)
                out.store(Tile(args.out, (b, query, head, 0)))
                if out.leads_its_rows:
                    args.lse[b, head, query] = totals.lse[0]

    return merge
