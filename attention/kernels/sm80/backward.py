"""Attention backward by mma.sync. A block keeps K, V, dK and dV of one tile, and loops over the queries.

S, P, dP and dS are transposed: keys by queries. P and dS go through shared memory, so that each of the five
products can give its warps the squarest parts of its result, which read the least.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, Worker, recompute
from attention.kernels.common.signature import integers
from attention.kernels.gpu.key_tiles import KeyTile, Step, each_key_tile
from attention.kernels.gpu.score_gradients import ScoreGradients
from attention.kernels.gpu.signature import backward_parameters
from attention.kernels.gpu.specs import Total, tile_width
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm80.operands import (
    OWN_MEMORY,
    accumulator,
    allocate,
    gemm_for,
    held_in_registers,
    share,
)
from attention.kernels.sm80.row_pointer import RowPointer
from attention.kernels.sm80.specs import MmaBackward, MmaBackwardScalars
from fused_softmax.blocks import SharedTile, wait_loads
from fused_softmax.blocks.atomics import add_slab
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.packed_fragment import PackedFragment
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.language.inline_ptx import asm, pinned, shared_address
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, settled, variable, when
from fused_softmax.runtime.targets import VECTOR_BYTES


def backward(spec: MmaBackward) -> PrimFunc:
    @gpu_program(backward_parameters(spec, integers(*MmaBackwardScalars._fields)), OWN_MEMORY)
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            with each_key_tile(spec, partial(_find_worker, spec, args, block)) as tile:
                _Backward(spec, tile).run()

    return backward


def _find_worker(spec: MmaBackward, args: Any, block: Expr) -> Worker:
    """Without `pinned`, every tensor's address would be computed before the loop over tiles, and spill."""
    return Worker.numbered(pinned(block), args, spec.variant)


class _QueryStream:
    """Q, dO and the totals of one step after another. With two stages, they load a whole step ahead."""

    def __init__(self, spec: MmaBackward, tile: KeyTile) -> None:
        self._spec = spec
        self._tile = tile
        self.q = allocate(spec.tiles.q)
        self.dout = allocate(spec.tiles.dout)
        self.totals = T.alloc_shared((spec.stages, len(spec.totals), spec.queries), "float32")
        slot = tile.scoring.queries.slot
        self._q_rows = RowPointer(tile.scoring.args.q, slot=slot)
        self._dout_rows = RowPointer(tile.scoring.args.dout, slot=slot)
        self._totals_source = tile.totals_address(len(spec.totals))

    def stage(self, number: Expr) -> Expr:
        return number & 1 if self._spec.stages == 2 else 0

    def totals_address(self, stage: Expr) -> Expr:
        return shared_address(self.totals) + stage * self._spec.totals_bytes

    def fetch(self, step: Step) -> None:
        rows = self._tile.query_rows(step)
        stage = self.stage(step.number)
        self.q.stage(stage).start_load(self._q_rows.tile(rows))
        self.dout.stage(stage).start_load(self._dout_rows.tile(rows))
        own = T.get_thread_binding() * VECTOR_BYTES
        with when(own < self._spec.totals_bytes):
            source = self._totals_source(step) + T.Cast("uint64", own)
            asm(
                f"cp.async.cg.shared.global [$0], [$1], {VECTOR_BYTES};",
                self.totals_address(stage) + own,
                source,
            )

    def fetch_after(self, step: Step) -> None:
        with when(step.number + 1 < self._tile.steps):
            self.fetch(self._tile.after(step))


class _Backward:
    def __init__(self, spec: MmaBackward, tile: KeyTile) -> None:
        self.spec = spec
        self.tile = tile
        self.args = tile.scoring.args
        self.gemm = gemm_for(spec, mirrored=True)
        self.stream = _QueryStream(spec, tile)
        self.k = allocate(spec.tiles.k)
        self.shared_p = allocate(spec.tiles.p)
        self.shared_ds = allocate(spec.tiles.ds)
        self.s = accumulator(spec, spec.keys, spec.queries)
        self.dp = accumulator(spec, spec.keys, spec.queries)
        self.dq = accumulator(spec, spec.queries, tile_width(spec.dim))
        self.dk = accumulator(spec, spec.keys, tile_width(spec.dim))
        self.dv = accumulator(spec, spec.keys, tile_width(spec.value_dim))

    def run(self) -> None:
        tile = self.tile
        self.dk.zero()
        self.dv.zero()
        with when(tile.steps > 0):
            self.stream.fetch(tile.step(0))
            v = self._load_keys()
            add_dq = self._dq_reduction()
            with tile.each_step() as step:
                self._step(step, v)
                add_dq(step)
        self.dk.scale_rows(self.dk.row_values(self.args.scale))
        store_rows(self.dk, self.args.dk, tile.rows)
        store_rows(self.dv, self.args.dv, tile.rows)
        T.evaluate(T.sync_threads())  # the block's next tile overwrites K

    def _load_keys(self) -> SharedTile | PackedFragment:
        """Starts the loads of K and V, and returns V."""
        spec, scoring = self.spec, self.tile.scoring
        rows = scoring.keys.rows(self.tile.keys, self.tile.kv_head, scoring.seen_keys())
        self.k.start_load(rows.of(self.args.k))
        if spec.tiles.v is None:
            return held_in_registers(rows.of(self.args.v, vector=2), tile_width(spec.value_dim), self.dp)
        v = allocate(spec.tiles.v)
        v.start_load(rows.of(self.args.v))
        return v

    def _step(self, step: Step, v: SharedTile | PackedFragment) -> None:
        stream = self.stream
        stage = stream.stage(step.number)
        q, dout = stream.q.stage(stage), stream.dout.stage(stage)
        wait_loads()
        if self.spec.stages == 2:
            stream.fetch_after(step)
        self._find_p_and_ds(step, q, dout, v)
        T.evaluate(T.sync_threads())

        self.gemm(self.dv, self.shared_p, dout)
        self.gemm(self.dk, self.shared_ds, q)
        if self.spec.stages == 1:
            T.evaluate(T.sync_threads())
            stream.fetch_after(step)
        self.gemm(self.dq, self.shared_ds, self.k, transpose_a=True, clear=True)

    def _find_p_and_ds(
        self, step: Step, q: SharedTile, dout: SharedTile, v: SharedTile | PackedFragment
    ) -> None:
        """Computes a step's P and dS, and stores them to shared memory."""
        s, dp = self.s, self.dp
        stage = self.stream.stage(step.number)
        gradients = ScoreGradients(self.tile, step, self.stream.totals_address(stage), s, dp)
        self.gemm(s, self.k, q, transpose_b=True, clear=True)
        if Total.OFFSET in self.spec.totals:
            gradients.recompute()
            share(s, self.shared_p)
            self.gemm(dp, v, dout, transpose_b=True, clear=True)
            gradients.differentiate()
        else:
            self.gemm(dp, v, dout, transpose_b=True, clear=True)
            self.tile.mask(s, step)
            if Total.GIVEN_DELTA in self.spec.totals:
                has_one_tile = self.tile.scoring.keys.length <= self.spec.keys
                with when(all_of(self.args.has_all_keys != 0, has_one_tile)):
                    self._refine_delta(step, stage)
            gradients.backpropagate()
            share(s, self.shared_p)
        share(dp, self.shared_ds)

    def _refine_delta(self, step: Step, stage: Expr) -> None:
        """Recomputes delta as rowsum(P * dP). With few keys dP - delta cancels, so both must round alike."""
        tile = self.tile
        totals = self.stream.totals
        terms = self.shared_p.buffer  # free until P is stored
        plane = self.spec.totals.index
        with T.unroll(self.s.layout.registers) as register:
            key, query = self.s.position(register)
            own = QueryTotals(
                shift=totals[stage, plane(Total.SHIFT), query],
                normaliser=totals[stage, plane(Total.NORMALISER), query],
                delta=totals[stage, plane(Total.DELTA), query],
            )
            at = step.place(tile.keys, (key, query))
            probability, dropout = recompute(tile.scoring, at, self.s[register], own)
            T.buffer_store(terms, probability * (self.dp[register] * dropout), [key, query])
        T.evaluate(T.sync_threads())
        query = T.get_thread_binding()
        with when(query < self.spec.queries):
            total = variable(T.float32(0))
            with T.serial(tile.rows.count) as key:
                assign(total, total + terms[key, query])
            delta = total + totals[stage, plane(Total.GIVEN_DELTA), query]
            T.buffer_store(totals, delta, [stage, plane(Total.DELTA), query])
        T.evaluate(T.sync_threads())

    def _dq_reduction(self) -> Callable[[Step], None]:
        """A function that adds a step's dQ to its sums. A slab may lie past the sequence."""
        spec, dq = self.spec, self.dq
        slabs = dq.slots // 2  # a lane has two rows of each
        row = dq.lane // WARP * slabs * MMA_ROWS
        sums = self.tile.dq_address(row, dq.origin[1])

        def add(step: Step) -> None:
            first = settled(sums(step))
            for slab in range(slabs):
                with when(step.queries.start + row + slab * MMA_ROWS < self.tile.scoring.queries.length):
                    add_slab(dq, slab, first + 4 * slab * MMA_ROWS * spec.dim, spec.dim, spec.dq_vector)

        return add
