"""The backward's preprocess, which prepares its workspace, and postprocess, which turns the sums into dQ.

In both, a block takes one tile of one head's queries.

`totals` has whole tiles of queries per sequence and head, and in a tile a plane of floats for each of
`BackwardSpec.totals`. `dq_sums` has whole slabs of 16 queries, in the order of blocks/atomics.py.
"""

from typing import Any

import tilelang.language as T

from attention.kernels.common.ordering import first_tile, sequence_with_tile
from attention.kernels.common.sequences import RowSet, Sequence, query_sequence
from attention.kernels.common.signature import Parameters, integers
from attention.kernels.gpu.signature import ON_GPU, workspace_parameters
from attention.kernels.gpu.specs import (
    WIDEST_STRIP,
    Postprocess,
    Preprocess,
    Total,
    WorkspaceSpec,
    tile_width,
)
from attention.kernels.gpu.stores import store_rows
from fused_softmax.blocks import Fragment, FragmentLayout, MmaFragment, Span, Tile
from fused_softmax.blocks.atomics import GROUP_FLOATS, PER_LANE, groups_before, place_in_group
from fused_softmax.blocks.conditional_softmax import is_huge
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.packed_fragment import GROUP
from fused_softmax.blocks.scalars import quotient, remainder, tiles_in
from fused_softmax.blocks.scores import LOG2_E, MINUS_INFINITY
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, settled
from fused_softmax.runtime.targets import VECTOR_BYTES

_LANES_PER_QUERY = 4  # in the preprocess
_LANES_PER_SLAB = _LANES_PER_QUERY * MMA_ROWS


def is_marked(offset: Expr) -> Expr:
    """An offset's last bit says that the query's scores are huge, so its shift must be subtracted first."""
    return T.reinterpret(offset, "uint32") & 1 != 0


def preprocess(spec: Preprocess) -> PrimFunc:
    """Writes the totals, and zeroes dQ's sums."""
    threads = _LANES_PER_QUERY * spec.queries
    parameters = {
        **_parameters(spec),
        **ON_GPU.rows("out", "dout", rank=4, dtype=spec.dtype, width=spec.value_dim),
        **ON_GPU.rows("lse", "shift", "normaliser", "delta", rank=3, dtype="float32"),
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
                terms = out_times_dout(args, layout, T.meta_var((*rows.index(0), 0)), axis=1)
                dots = terms.row_sum()
                row = terms.row(0)
                if terms.leads_its_rows:
                    _write_totals(spec, args, tile, rows, row, dots[0])
                for copy in T.serial(args.dq_sums.shape[0]):
                    slab = T.get_thread_binding() // _LANES_PER_SLAB
                    if slab * MMA_ROWS < rows.count:
                        for step in T.unroll(T.ceildiv(spec.dim, _LANES_PER_QUERY * PER_LANE)):
                            lane = T.meta_var(T.get_thread_binding() % _LANES_PER_SLAB)
                            first = (step * _LANES_PER_SLAB + lane) * PER_LANE
                            if first < MMA_ROWS * spec.dim:
                                for i in T.vectorized(PER_LANE):
                                    args.dq_sums[(copy, *tile[:2], first_slab + slab, first + i)] = 0.0

    return preprocess


@T.macro
def out_times_dout(args: Any, layout: FragmentLayout, corner: tuple[Expr, ...], axis: int) -> Fragment:
    """Returns a tile of O * dO, whose rows lie along `axis`: the queries or the heads."""
    out, dout = Fragment(layout), Fragment(layout)
    for fragment, tensor in [(out, args.out), (dout, args.dout)]:
        fragment.load(Tile(tensor, corner, axes=(axis, 3), vector=VECTOR_BYTES // tensor.dtype.bytes))
    out.multiply(dout)
    return out


@T.macro
def _write_totals(spec: Preprocess, args: Any, tile: Any, rows: RowSet, row: Expr, dot: Expr) -> None:
    """Writes one query's totals. Rows past the last query, like empty ones, get probabilities of 0."""
    values = T.alloc_local((len(spec.totals),), "float32")
    has_offset = T.meta_var(Total.OFFSET in spec.totals)
    for plane in T.unroll(len(spec.totals)):
        values[plane] = T.Select(T.And(has_offset, plane == 0), MINUS_INFINITY, 0.0)
    if row < rows.count:
        slot, query, head = T.meta_var(rows.index(row))
        at = T.meta_var((slot, head, query))
        delta = T.alloc_var("float32", init=dot)
        if args.has_delta != 0:
            if Total.GIVEN_DELTA in spec.totals:
                values[spec.totals.index(Total.GIVEN_DELTA)] = args.delta[at]
            delta += args.delta[at]
            args.delta[at] = delta
        values[spec.totals.index(Total.DELTA)] = delta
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


def postprocess(spec: Postprocess) -> PrimFunc:
    """Adds up the copies of dQ's sums, and scales them."""
    dq = ON_GPU.rows("dq", rank=4, dtype=spec.dtype, width=spec.dim)
    strips = tiles_in(spec.dim, WIDEST_STRIP)
    width = tile_width(tiles_in(spec.dim, strips))
    threads = spec.queries // MMA_ROWS * WARP * strips  # a warp per slab and strip

    @gpu_program(_parameters(spec) | dq | {"scale": T.float32()})
    def postprocess(args: Any) -> None:
        with T.Kernel(_tiles(args), threads=threads) as block:
            Tile(args.dq_sums).require_vectors(spec.vector)
            tile, first_slab, rows = T.meta_var(_locate(spec, args, block, args.dq.shape[1]))
            total = MmaFragment(spec.queries, width * strips, strips=strips)
            slab = total.lane // WARP
            if slab * MMA_ROWS < rows.count:
                total.zero()
                for copy in T.unroll(args.dq_sums.shape[0], unroll_factor=1):
                    _add_copy(spec, total, args.dq_sums, T.meta_var((copy, *tile[:2], first_slab + slab)))
                total.scale_rows(total.row_values(args.scale))
                store_rows(total, args.dq, rows)

    return postprocess


@T.macro
def _add_copy(spec: Postprocess, total: Fragment, sums: Buffer, slab: tuple[Expr, ...]) -> None:
    loaded = T.alloc_local((spec.vector,), "float32")
    for group in T.unroll(total.layout.cols // GROUP):
        if group < groups_before(total, spec.dim):
            for part in T.unroll(PER_LANE // spec.vector):
                first = (total.origin[1] // GROUP + group) * GROUP_FLOATS
                for i in T.vectorized(spec.vector):
                    loaded[i] = sums[(*slab, first + place_in_group(part * spec.vector, spec.vector) + i)]
                for i in T.unroll(spec.vector):
                    total[group * PER_LANE + part * spec.vector + i] += loaded[i]


def _parameters(spec: WorkspaceSpec) -> Parameters:
    return workspace_parameters() | ON_GPU.strided(*spec.lengths, rank=1, dtype="int32")


def _tiles(args: Any) -> Expr:
    slots, heads, tiles, _ = args.totals.shape
    return slots * heads * tiles


def _locate(
    spec: WorkspaceSpec, args: Any, block: Expr, length: Expr
) -> tuple[tuple[Expr, ...], Expr, RowSet]:
    """A tile's index in `totals`, its first slab in `dq_sums`, and its queries."""
    _, heads, tiles, _ = args.totals.shape
    head = settled(remainder(block, heads))
    rest = quotient(block, heads)
    slot, number = settled(quotient(rest, tiles)), settled(remainder(rest, tiles))
    sequence = Sequence(slot, 0, length)
    first = first_slab = 0
    if spec.lengths:
        batch = sequence_with_tile(args.cu_seqlens_q, length, number, spec.queries)
        sequence = query_sequence(args, batch, length)
        first = first_tile(args.cu_seqlens_q, length, batch, spec.queries)
        first_slab = first_tile(args.cu_seqlens_q, length, batch, MMA_ROWS)
    own = settled(number - first)
    start = settled(T.Select(own >= 0, own * spec.queries, sequence.length))
    slab = settled(first_slab + start // MMA_ROWS)
    return (slot, head, number), slab, sequence.rows(Span(start, start + spec.queries), head)


def _with_last_bit(value: Expr, bit: int) -> Expr:
    return T.reinterpret(T.reinterpret(value, "uint32") & T.uint32(2**32 - 2) | T.uint32(bit), "float32")
