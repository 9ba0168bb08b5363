"""Attention backward on tensor cores. A tile of keys stays, with dk and dv, while the queries pass."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate
from attention.kernels.common.sequences import RowSet
from attention.kernels.common.signature import backward_parameters
from attention.kernels.sm80 import transfers
from attention.kernels.sm80.accumulators import Accumulator
from attention.kernels.sm80.forward import FULL_ROWS
from attention.kernels.sm80.key_tiles import KeyTile, Step, add_atomically, each_key_tile
from attention.kernels.sm80.transfers import await_loads, shared_tile, start_load
from attention.kernels.specs import TOTALS, CudaBackward
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program


def backward(spec: CudaBackward) -> PrimFunc:
    @program(backward_parameters(spec), transfers.PASS_OPTIONS)
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            transfers.assume_aligned(args.dk, args.dv, args.dq_sums)
            with each_key_tile(spec, Worker.numbered(block, args, spec.variant)) as tile:
                _key_tile(spec, tile)

    return backward


class QueryStream:
    def __init__(self, spec: CudaBackward, tile: KeyTile) -> None:
        self.size, self.tile = spec.queries, tile
        self.q = shared_tile(spec, self.size, spec.dim)
        self.dout = shared_tile(spec, self.size, spec.value_dim)
        self.totals = T.alloc_shared((self.size, TOTALS), "float32")

    @T.inline
    def fetch(self, step: Step) -> None:
        """Rows past the last query get a normaliser of 0."""
        args, rows, i = self.tile.scoring.args, self.tile.query_rows(step), T.get_thread_binding()
        start_load(args.q, rows, self.q)
        start_load(args.dout, rows, self.dout)
        if i < self.size:
            source = T.meta_var(T.access_ptr(args.totals[(*rows.index(i), 0)], "r", TOTALS))
            T.ptx_cp_async(T.access_ptr(self.totals[i, 0], "w", TOTALS), source, TOTALS, i < rows.count)


@T.macro
def _key_tile(spec: CudaBackward, tile: KeyTile) -> None:
    args, scores, stream = tile.scoring.args, (spec.keys, spec.queries), QueryStream(spec, tile)
    k, v = shared_tile(spec, spec.keys, spec.dim), shared_tile(spec, spec.keys, spec.value_dim)
    weights, grads = shared_tile(spec, *scores), shared_tile(spec, *scores)
    products, dweights = Accumulator(*scores), Accumulator(*scores)
    dq, dk, dv = [Accumulator(*like.shape) for like in (stream.q, k, v)]

    if tile.steps > 0:
        start_load(args.k, tile.rows, k)
        start_load(args.v, tile.rows, v)
        stream.fetch(tile.step(0))
    dk.zero()
    dv.zero()
    with tile.each_step() as step:
        await_loads()
        T.gemm(k, stream.q, products.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS)
        T.gemm(v, stream.dout, dweights.buffer, transpose_B=True, clear_accum=True, policy=FULL_ROWS)
        tile.mask(products, step)
        for r in T.unroll(products.layout.registers):
            j, i = products.position(r)
            at, totals = step.place(tile.keys, (j, i)), QueryTotals.at(stream.totals, i)
            products[r], dweights[r] = backpropagate(
                tile.scoring, at, products[r], dweights[r], totals, add_atomically
            )
        products.store_shared(weights)
        dweights.store_shared(grads)
        T.sync_threads()

        T.gemm(weights, stream.dout, dv.buffer, policy=FULL_ROWS)
        T.gemm(grads, stream.q, dk.buffer, policy=FULL_ROWS)
        T.sync_threads()
        if step.number + 1 < tile.steps:
            stream.fetch(tile.after(step))
        T.gemm(grads, k, dq.buffer, transpose_A=True, clear_accum=True, policy=FULL_ROWS)
        _add_rows(dq, args.dq_sums, tile.dq_copy, tile.query_rows(step))

    dk.scale_rows(dk.row_values(args.scale))
    T.sync_threads()
    dk.store_shared(k)
    dv.store_shared(v)
    T.sync_threads()
    transfers.store(k, args.dk, tile.rows)
    transfers.store(v, args.dv, tile.rows)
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
