"""The mma.sync backward's preprocess: adds rowsum(O * dO) to each query's delta, and packs its totals."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.signature import Declarer
from attention.kernels.specs import TOTALS, CudaPreprocess
from fused_softmax.blocks import Fragment, FragmentLayout, Tile
from fused_softmax.blocks.scalars import quotient, remainder, tiles_in
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Expr, PrimFunc, settled

QUERIES, THREADS = 32, 128


def preprocess(spec: CudaPreprocess) -> PrimFunc:
    declare = Declarer(on_cpu=False)
    parameters = {
        **declare.rows("out dout", 4, spec.dtype),
        **declare.rows("shift normaliser delta", 3, "float32"),
        **declare.rows("totals", 4, "float32", TOTALS),
    }

    @gpu_program(parameters)
    def preprocess(args: Any) -> None:
        slots, heads, queries = T.meta_var(args.delta.shape)
        with T.Kernel(slots * tiles_in(queries, QUERIES) * heads, threads=THREADS) as block:
            head, rest = settled(remainder(block, heads)), quotient(block, heads)
            slot = settled(quotient(rest, tiles_in(queries, QUERIES)))
            first = settled(remainder(rest, tiles_in(queries, QUERIES)) * QUERIES)
            layout = FragmentLayout.coalesced(QUERIES, spec.width, THREADS, dtype=spec.dtype)
            terms = out_times_dout(args, layout, (slot, first, head))
            dots, query = terms.row_sum(), first + terms.row(0)
            if terms.leads_its_rows and query < queries:
                args.totals[slot, query, head, 3] = args.delta[slot, head, query]
                args.delta[slot, head, query] += dots[0]
                for kind, tensor in [(0, args.shift), (1, args.normaliser), (2, args.delta)]:
                    args.totals[slot, query, head, kind] = tensor[slot, head, query]

    return preprocess


@T.macro
def out_times_dout(args: Any, layout: FragmentLayout, corner: tuple[Expr, ...]) -> Fragment:
    out, dout = Fragment(layout), Fragment(layout)
    for fragment, tensor in [(out, args.out), (dout, args.dout)]:
        fragment.load(Tile(tensor, (*corner, 0), axes=(1, 3), vector=VECTOR_BYTES // tensor.dtype.bytes))
    out.multiply(dout)
    return out
