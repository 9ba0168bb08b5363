"""Attention backward by mma.sync. A block keeps K, V, dK and dV of one tile, and loops over the queries.

S, P, dP and dS are transposed: keys by queries.
"""

from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate, recompute
from attention.kernels.common.learning import AtomicGradients, add_atomically
from attention.kernels.common.signature import backward_parameters
from attention.kernels.sm80.key_tiles import KeyTile, Step, each_key_tile
from attention.kernels.sm80.streams import gemm_for, head_tile
from attention.kernels.specs import TOTALS, CudaBackward
from fused_softmax.blocks import MmaFragment, SharedTile, Tile, wait_loads
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Buffer, PrimFunc, when


def backward(spec: CudaBackward) -> PrimFunc:
    @gpu_program(backward_parameters(spec))
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            with each_key_tile(spec, Worker.numbered(block, args, spec.variant)) as tile:
                _key_tile(spec, tile)

    return backward


class QueryStream:
    def __init__(self, spec: CudaBackward, tile: KeyTile) -> None:
        self.size, self.tile = spec.queries, tile
        self.q = head_tile(spec, self.size, spec.dim)
        self.dout = head_tile(spec, self.size, spec.value_dim)
        self.totals = T.alloc_shared((self.size, TOTALS), "float32")

    @T.inline
    def fetch(self, step: Step) -> None:
        """Starts a step's loads. Rows past the last query get a normaliser of 0."""
        args, rows, i = self.tile.scoring.args, self.tile.query_rows(step), T.get_thread_binding()
        self.q.start_load(rows.of(args.q))
        self.dout.start_load(rows.of(args.dout))
        if i < self.size:
            source = T.meta_var(T.access_ptr(args.totals[(*rows.index(i), 0)], "r", TOTALS))
            T.ptx_cp_async(T.access_ptr(self.totals[i, 0], "w", TOTALS), source, TOTALS, i < rows.count)


@T.macro
def _key_tile(spec: CudaBackward, tile: KeyTile) -> None:
    args, scores, stream = tile.scoring.args, (spec.keys, spec.queries), QueryStream(spec, tile)
    k, v = head_tile(spec, spec.keys, spec.dim), head_tile(spec, spec.keys, spec.value_dim)
    shared_p, shared_ds = [SharedTile(*scores, spec.variant.dtype) for _ in range(2)]
    gemm = T.meta_var(gemm_for(spec, mirrored=True))
    s, dp = MmaFragment(*scores), MmaFragment(*scores)
    dq, dk, dv = [MmaFragment(*like.extent) for like in (stream.q, k, v)]

    if tile.steps > 0:
        seen_rows = tile.scoring.keys.rows(tile.keys, tile.kv_head, tile.scoring.seen_keys())
        k.start_load(seen_rows.of(args.k))
        v.start_load(seen_rows.of(args.v))
        stream.fetch(tile.step(0))
    dk.zero()
    dv.zero()
    with tile.each_step() as step:
        wait_loads()
        gemm(s, k, stream.q, transpose_b=True, clear=True)
        gemm(dp, v, stream.dout, transpose_b=True, clear=True)
        tile.mask(s, step)
        if spec.variant.dtype == "float32":
            with when(all_of(args.has_all_keys != 0, tile.scoring.keys.length <= spec.keys)):
                _refine_delta(tile, step, s, dp, stream.totals, shared_p)
        captured = AtomicGradients(args, spec.variant)
        for r in T.unroll(s.layout.registers):  # S becomes P, and dP becomes dS
            j, i = s.position(r)
            at, totals = step.place(tile.keys, (j, i)), QueryTotals.at(stream.totals, i)
            s[r], dp[r] = backpropagate(tile.scoring, at, s[r], dp[r], totals, add_atomically, captured)
        captured.flush()
        s.store(shared_p)
        dp.store(shared_ds)
        T.sync_threads()

        gemm(dv, shared_p, stream.dout)
        gemm(dk, shared_ds, stream.q)
        T.sync_threads()
        if step.number + 1 < tile.steps:
            stream.fetch(tile.after(step))
        gemm(dq, shared_ds, k, transpose_a=True, clear=True)
        copy, rows = tile.dq_copy, tile.query_rows(step)
        dq.atomic_add(Tile.gathered(args.dq_sums, lambda i: (copy, *rows.index(i)), rows.count, vector=2))

    dk.scale_rows(dk.row_values(args.scale))
    T.sync_threads()
    dk.store(k)
    dv.store(v)
    T.sync_threads()
    k.store(tile.rows.of(args.dk))
    v.store(tile.rows.of(args.dv))
    T.sync_threads()


@T.macro
def _refine_delta(
    tile: KeyTile, step: Step, s: MmaFragment, dp: MmaFragment, totals: Buffer, terms: SharedTile
) -> None:
    """Recomputes delta as rowsum(P * dP). With few keys dP - delta cancels, so both must round alike."""
    for r in T.unroll(s.layout.registers):
        j, i = s.position(r)
        probability, dropout = recompute(
            tile.scoring, step.place(tile.keys, (j, i)), s[r], QueryTotals.at(totals, i)
        )
        terms.buffer[j, i] = probability * (dp[r] * dropout)
    T.sync_threads()
    query = T.get_thread_binding()
    if query < tile.spec.queries:
        total = T.alloc_var("float32", init=0.0)
        for key in T.serial(tile.rows.count):
            total += terms.buffer[key, query]
        totals[query, 2] = total + totals[query, 3]
    T.sync_threads()
