"""Attention backward on tensor cores. A tile of keys stays, with dk and dv, while the queries pass."""

from typing import Any

import tilelang.language as T

from attention.cuda import transfers
from attention.cuda.accumulators import Accumulator
from attention.cuda.forward import FULL_ROWS
from attention.cuda.transfers import await_loads, publish_shared, shared_tile, start_load
from attention.operands.gradients import QueryTotals, Worker, backpropagate
from attention.operands.scoring import Place, Scoring
from attention.operands.sequences import RowSet
from attention.operands.signature import backward_parameters
from attention.operands.visits import Visits
from attention.specs import CudaBackward
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.scores import MINUS_INFINITY
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program, settled


def backward(spec: CudaBackward) -> PrimFunc:
    @program(backward_parameters(spec), transfers.pass_options(spec))
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            transfers.assume_aligned(args.dk, args.dv, args.dq_sums)
            worker = Worker.numbered(block, args, spec.variant)
            for unit in T.serial(worker.units):
                scoring, kv_head = worker.unit(unit)
                for turn in T.serial(worker.turns(scoring.keys.length, spec.keys)):
                    _key_tile(
                        spec, worker, scoring, worker.tile(turn, scoring.keys.length, spec.keys), kv_head
                    )

    return backward


class QueryStream:
    """The tiles of queries that see some keys, for each head of their group in turn."""

    def __init__(self, spec: CudaBackward, scoring: Scoring, keys: Span, heads: Span) -> None:
        self.size, self.scoring, self.first_head = spec.queries, scoring, heads.start
        self.q, self.dout = (
            shared_tile(spec, self.size, spec.dim),
            shared_tile(spec, self.size, spec.value_dim),
        )
        self.row_values = T.alloc_shared((3, self.size), "float32")
        tiles = scoring.queries_that_see(keys).tiles(self.size)
        self.first, self.per_head = settled(tiles.start), settled(tiles.stop - tiles.start)
        group = heads.stop - heads.start
        self.visits = Visits.of(
            scoring.args, scoring.batch, quotient(heads.start, group), quotient(keys.start, spec.keys)
        )
        self.steps = self.visits.count if self.visits else self.per_head * group

    def at(self, step: Expr) -> tuple[Expr, Span]:
        step = self.visits.tile(step) if self.visits else step
        start = settled((self.first + remainder(step, self.per_head)) * self.size)
        return settled(self.first_head + quotient(step, self.per_head)), Span(start, start + self.size)

    def totals(self, i: Expr) -> QueryTotals:
        return QueryTotals(*(self.row_values[kind, i] for kind in range(3)))

    @T.inline
    def fetch(self, step: Expr) -> None:
        """Rows past the last query get a normaliser of 0."""
        args, (head, queries), i = self.scoring.args, self.at(step), T.get_thread_binding()
        rows = self.scoring.queries.rows(queries, head)
        start_load(args.q, rows, self.q)
        start_load(args.dout, rows, self.dout)
        if i < self.size:
            slot, row, _head = rows.index(i)
            for kind, tensor in [(0, args.shift), (1, args.normaliser), (2, args.delta)]:
                target = T.meta_var(T.access_ptr(self.row_values[kind, i], "w", 1))
                T.ptx_cp_async(target, T.access_ptr(tensor[slot, head, row], "r", 1), 1, i < rows.count)


@T.macro
def _key_tile(spec: CudaBackward, worker: Worker, scoring: Scoring, keys: Span, kv_head: Expr) -> None:
    args, key_rows, tile = scoring.args, scoring.keys.rows(keys, kv_head), (spec.keys, spec.queries)
    stream = QueryStream(spec, scoring, keys, Span(kv_head * worker.group, (kv_head + 1) * worker.group))
    k, v = shared_tile(spec, spec.keys, spec.dim), shared_tile(spec, spec.keys, spec.value_dim)
    weights, grads = shared_tile(spec, *tile), shared_tile(spec, *tile)
    products, dweights = Accumulator(*tile), Accumulator(*tile)
    dq, dk, dv = [Accumulator(*like.shape) for like in (stream.q, k, v)]

    if stream.steps > 0:
        start_load(args.k, key_rows, k)
        start_load(args.v, key_rows, v)
        stream.fetch(0)
    dk.zero()
    dv.zero()
    for step in T.serial(stream.steps):
        head, queries = stream.at(step)
        await_loads(spec.wgmma)
        T.gemm(k, stream.q, products.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS)
        T.gemm(v, stream.dout, dweights.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS)
        if scoring.asks_mask_mod(stream.visits, step):
            for r in T.unroll(products.layout.registers):
                j, i = products.position(r)
                products[r] = scoring.through_mask_mod(
                    products[r], Place(head, queries.start + i, keys.start + j)
                )
        if not scoring.mask.keeps_all(queries, Span(keys.start, keys.start + spec.keys)):
            for r in T.unroll(products.layout.registers):
                j, i = products.position(r)
                products[r] = T.Select(
                    scoring.mask.keeps(queries.start + i, keys.start + j), products[r], MINUS_INFINITY
                )
        for r in T.unroll(products.layout.registers):
            j, i = products.position(r)
            at = Place(head, queries.start + i, keys.start + j)
            products[r], dweights[r] = backpropagate(
                scoring, at, products[r], dweights[r], stream.totals(i), _add
            )
        products.store_shared(weights)
        dweights.store_shared(grads)
        publish_shared(spec.wgmma)

        T.gemm(weights, stream.dout, dv.buffer, policy=FULL_ROWS)
        T.gemm(grads, stream.q, dk.buffer, policy=FULL_ROWS)
        T.sync_threads()
        if step + 1 < stream.steps:
            stream.fetch(step + 1)
        T.gemm(grads, k, dq.buffer, transpose_A=True, clear_accum=True, policy=FULL_ROWS)
        _add_rows(
            dq,
            args.dq_sums,
            remainder(worker.split, args.dq_sums.shape[0]),
            scoring.queries.rows(queries, head),
        )

    dk.scale_rows(dk.row_values(args.scale))
    T.sync_threads()
    dk.store_shared(k)
    dv.store_shared(v)
    T.sync_threads()
    transfers.store(k, args.dk, key_rows)
    transfers.store(v, args.dv, key_rows)
    T.sync_threads()


@T.macro
def _add_rows(tile: Accumulator, sums: Buffer, copy: Expr, rows: RowSet) -> None:
    """Row by row, so that the address of each is computed once."""
    pair, layout = T.alloc_local((2,), "float32"), tile.layout
    for slot in tile.each_slot():
        if tile.row(slot) < rows.count:
            for turn in T.unroll(layout.registers // (2 * layout.rows_per_lane)):
                register = 2 * (turn * layout.rows_per_lane + slot)
                column = tile.position(register)[1]
                pair[0], pair[1] = tile[register], tile[register + 1]
                if column < sums.shape[-1]:
                    T.atomic_addx2(sums[(copy, *rows.index(tile.row(slot)), column)], pair[0])


@T.macro
def _add(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.atomic_add(tensor[index], value)
