"""The backward's preprocess, which prepares its workspace, and postprocess, which turns the sums into dQ.

`totals` has whole tiles of queries for each sequence and head, and in a tile a plane of floats for each of
`HopperBackward.totals`. `dq_sums` has whole slabs of 16 queries, in the accumulators' order, so that a warp
adds one unbroken run: in a slab groups of 8 columns, and in a group four floats for each lane.
"""

from typing import Any

import tilelang.language as T

from attention.kernels.common.ordering import first_tile, sequence_with_tile
from attention.kernels.common.sequences import RowSet, Sequence, query_sequence
from attention.kernels.common.signature import Declarer, integers, workspace_parameters
from attention.kernels.sm80.preprocess import out_times_dout
from attention.kernels.specs import HopperPostprocess, HopperPreprocess, WorkspaceSpec, tile_width
from fused_softmax.blocks import Fragment, FragmentLayout, Span, Tile
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.scores import LOG2_E, MINUS_INFINITY
from fused_softmax.blocks.sm90 import HalfFragment
from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.blocks.sm90.softmax import is_huge
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Expr, PrimFunc, settled

GROUP, PER_LANE = 8, 4  # the columns in a group, and each lane's floats of it


def is_marked(offset: Expr) -> Expr:
    """An offset's last bit says that the query's scores are huge, so its shift must be subtracted first."""
    return T.reinterpret(offset, "uint32") & 1 != 0


def preprocess(spec: HopperPreprocess) -> PrimFunc:
    declare, threads = Declarer(on_cpu=False), 4 * spec.queries
    parameters = {
        **_parameters(spec),
        **declare.rows("out dout", 4, spec.dtype, spec.value_dim),
        **declare.rows("lse shift normaliser delta", 3, "float32"),
        **integers("has_delta"),
    }

    @gpu_program(parameters)
    def preprocess(args: Any) -> None:
        with T.Kernel(_tiles(args), threads=threads) as block:
            Tile(args.dq_sums).require_vectors(PER_LANE)
            tile, first_slab, rows = T.meta_var(_locate(spec, args, block, args.out.shape[1]))
            if rows.count > 0:
                layout = FragmentLayout.coalesced(
                    spec.queries, tile_width(spec.value_dim), threads, dtype=spec.dtype
                )
                terms = out_times_dout(args, layout, T.meta_var(rows.index(0)))
                dots, row = terms.row_sum(), terms.row(0)
                if terms.leads_its_rows:
                    _write_totals(spec, args, tile, rows, row, dots[0])
                for copy in T.serial(args.dq_sums.shape[0]):
                    slab = T.get_thread_binding() // (4 * MMA_ROWS)
                    if slab * MMA_ROWS < rows.count:
                        for step in T.unroll(T.ceildiv(spec.dim, 4 * PER_LANE)):
                            first = (step * 4 * MMA_ROWS + T.get_thread_binding() % (4 * MMA_ROWS)) * PER_LANE
                            if first < MMA_ROWS * spec.dim:
                                for i in T.vectorized(PER_LANE):
                                    args.dq_sums[(copy, *tile[:2], first_slab + slab, first + i)] = 0.0

    return preprocess


@T.macro
def _write_totals(spec: HopperPreprocess, args: Any, tile: Any, rows: RowSet, row: Expr, dot: Expr) -> None:
    """Writes one query's totals. Rows past the last query, like empty ones, get probabilities of 0."""
    values, has_offset = T.alloc_local((len(spec.totals),), "float32"), T.meta_var("offset" in spec.totals)
    for plane in T.unroll(len(spec.totals)):
        values[plane] = T.Select(T.And(has_offset, plane == 0), MINUS_INFINITY, 0.0)
    if row < rows.count:
        slot, query, head = T.meta_var(rows.index(row))
        at, delta = T.meta_var((slot, head, query)), T.alloc_var("float32", init=dot)
        if args.has_delta != 0:
            delta += args.delta[at]
            args.delta[at] = delta
        values[len(spec.totals) - 1] = delta
        if has_offset:
            offset = settled(args.lse[at] * -LOG2_E)
            if offset != -MINUS_INFINITY:
                values[0] = _with_last_bit(offset, 0)
                if is_huge(offset):
                    values[0] = _with_last_bit(T.log2(args.normaliser[at]), 1)
        else:
            values[0], values[1] = args.shift[at], args.normaliser[at]
    for plane in T.unroll(len(spec.totals)):
        args.totals[(*tile, plane * spec.queries + row)] = values[plane]


def postprocess(spec: HopperPostprocess) -> PrimFunc:
    dq = Declarer(on_cpu=False).rows("dq", 4, spec.dtype, spec.dim)
    threads = spec.queries // MMA_ROWS * WARP

    @gpu_program(_parameters(spec) | dq | {"scale": T.float32()})
    def postprocess(args: Any) -> None:
        with T.Kernel(_tiles(args), threads=threads) as block:
            Tile(args.dq_sums).require_vectors(PER_LANE)
            tile, first_slab, rows = T.meta_var(_locate(spec, args, block, args.dq.shape[1]))
            total = Fragment(FragmentLayout.tensor_core(spec.queries, tile_width(spec.dim), threads))
            part, slab = T.alloc_local((PER_LANE,), "float32"), T.get_thread_binding() // WARP
            if slab * MMA_ROWS < rows.count:
                total.zero()
                for copy in T.unroll(args.dq_sums.shape[0], unroll_factor=1):
                    for group in T.unroll(spec.dim // GROUP):
                        first = (group * WARP + lane()) * PER_LANE
                        for i in T.vectorized(PER_LANE):
                            part[i] = args.dq_sums[(copy, *tile[:2], first_slab + slab, first + i)]
                        for i in T.unroll(PER_LANE):
                            total[group * PER_LANE + i] += part[i]
                total.scale_rows(total.row_values(args.scale))
                HalfFragment(total, spec.dtype).store(rows.of(args.dq))

    return postprocess


def _parameters(spec: WorkspaceSpec) -> dict[str, Any]:
    return workspace_parameters() | Declarer(on_cpu=False).strided(" ".join(spec.lengths), 1, "int32")


def _tiles(args: Any) -> Expr:
    slots, heads, tiles, _ = args.totals.shape
    return slots * heads * tiles


def _locate(
    spec: WorkspaceSpec, args: Any, block: Expr, length: Expr
) -> tuple[tuple[Expr, ...], Expr, RowSet]:
    """A tile's index in `totals`, its first slab in `dq_sums`, and its queries."""
    _, heads, tiles, _ = args.totals.shape
    head, rest = settled(remainder(block, heads)), quotient(block, heads)
    slot, number = settled(quotient(rest, tiles)), settled(remainder(rest, tiles))
    sequence, first, first_slab = Sequence(slot, 0, length), 0, 0
    if spec.lengths:
        batch = sequence_with_tile(args.cu_seqlens_q, length, number, spec.queries)
        sequence = query_sequence(args, batch, length)
        first, first_slab = (
            first_tile(args.cu_seqlens_q, length, batch, n) for n in (spec.queries, MMA_ROWS)
        )
    own = settled(number - first)
    start = settled(T.Select(own >= 0, own * spec.queries, sequence.length))
    slab = settled(first_slab + start // MMA_ROWS)
    return (slot, head, number), slab, sequence.rows(Span(start, start + spec.queries), head)


def _with_last_bit(value: Expr, bit: int) -> Expr:
    return T.reinterpret(T.reinterpret(value, "uint32") & T.uint32(2**32 - 2) | T.uint32(bit), "float32")
