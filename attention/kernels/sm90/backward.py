"""Attention backward on Hopper.

A task is a tile of keys. A persistent block keeps its K, V, dK and dV, and loops over the queries that see
it. Each of the block's warps has one role:

    scheduler warp       takes the next task, and hands it to the others
    three producers      load Q with its totals, dO, and K with V, by TMA
    consumer warpgroups  compute the five products, and add dQ to its sums in the workspace

S, P, dP and dS are transposed: keys by queries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import Worker
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.signature import integers
from attention.kernels.gpu.key_tiles import KeyTile, Step, each_key_tile
from attention.kernels.gpu.score_gradients import ScoreGradients
from attention.kernels.gpu.signature import backward_parameters
from attention.kernels.gpu.specs import Total
from attention.kernels.sm90.block import Block, Loader, persistent_parameters
from attention.kernels.sm90.schedule import schedule_tiles
from attention.kernels.sm90.specs import WGMMA_ROWS, HopperBackward, HopperBackwardScalars
from attention.options import CU_SEQLENS_Q
from fused_softmax.blocks import Span
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.scalars import minimum
from fused_softmax.blocks.sm90 import Accumulator, HalfFragment, SwizzledTile, start_gemm, wait_gemm
from fused_softmax.blocks.sm90.copies import load_bytes
from fused_softmax.blocks.sm90.reductions import ReduceAdd
from fused_softmax.blocks.sm90.scheduler import Task
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, settled, variable, when


def backward(spec: HopperBackward) -> PrimFunc:
    scalars = integers(*HopperBackwardScalars._fields)

    @gpu_program(persistent_parameters() | backward_parameters(spec, scalars))
    def backward(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.block_threads):
            _Backward(spec, args).start()

    return backward


class _Backward(Block):
    spec: HopperBackward

    def __init__(self, spec: HopperBackward, args: Any) -> None:
        super().__init__(spec, args)
        self.q, self.k, self.v, self.dout = (self.pipelines[name] for name in ("q", "k", "v", "dout"))
        self._shared = {
            name: SwizzledTile(self.roles, rows, cols, self.dtype, stages=stages, swizzle=swizzle)
            for name, (stages, rows, cols, swizzle) in spec.computed_tiles.items()
        }
        self._totals = self.roles.memory.allocate(spec.stages * self.spec.totals_bytes)
        self._reduce_add = ReduceAdd(self.roles, spec.staged_dq_bytes)

    def start(self) -> None:
        grid = self.args.batch_workers, self.args.head_workers, self.args.splits
        schedule = partial(schedule_tiles, self.scheduler, self.spec, self.args, grid, self._tasks_of)
        loaders = [partial(self._load_queries, name) for name in ("q", "dout")]
        self.roles.run(self._consume, *loaders, self._load_keys, schedule)

    @contextmanager
    def _tasks_of(self, place: Task) -> Iterator[Task]:
        """A worker's tiles go to one block, in order. Unless that order matters, it has only one."""
        batch, head, split = place
        worker = Worker(self.args, self.spec.variant, split, batch, head)
        with each_key_tile(self.spec, lambda: worker) as tile:
            yield tile.scoring.batch, tile.kv_head, tile.keys.start

    @contextmanager
    def _each_tile(self, holds_task: bool = False) -> Iterator[KeyTile]:
        with self.scheduler.each_task(holds_task) as (batch, kv_head, start):
            scoring = Scoring.of(self.args, self.spec.variant, batch)
            keys = Span(start, settled(minimum(start + self.spec.keys, scoring.keys.length)))
            yield KeyTile(self.spec, scoring, kv_head, keys)

    def _load_keys(self) -> None:
        loaders = [Loader(self, name, self.spec.variant.is_ragged) for name in ("k", "v")]
        with self._each_tile() as tile, when(tile.steps > 0):
            seen = tile.scoring.seen_keys()
            for loader in loaders:
                loader.load(tile.scoring.keys, tile.keys.start, tile.kv_head, seen=seen)

    def _load_queries(self, name: str) -> None:
        """Loads Q or dO. The queries' totals arrive in Q's stages."""
        loader = Loader(self, name, self.spec.variant.has(CU_SEQLENS_Q))
        brings_totals = name == "q"
        extra_bytes = self.spec.totals_bytes if brings_totals else 0
        with self._each_tile(holds_task=brings_totals) as tile:
            totals = tile.totals_address(len(self.spec.totals))
            with tile.each_step() as step:
                n = settled(loader.step)
                loader.load(tile.scoring.queries, step.queries.start, step.head, extra_bytes)
                if brings_totals:
                    load_bytes(self._totals_of(n), totals(step), self.spec.totals_bytes, self.q.full(n))

    def _consume(self) -> None:
        args = self.args
        kv_step, n = variable(0), variable(0)  # the steps of K's and V's pipelines, and of Q's and dO's
        with self._each_tile() as tile:
            dk, dv = (Accumulator(self.roles, self.spec.keys, x.tile.cols) for x in (self.q, self.dout))
            dk.zero()
            dv.zero()
            with when(tile.steps > 0):
                k, v = self.k.arrived(kv_step), self.v.arrived(kv_step)
                dq = Accumulator(self.roles, self.spec.queries, k.cols)
                add_dq = self._dq_reduction(tile, dq)
                if self.spec.variant.has_bare_scores:
                    tile.hoist_mask(Accumulator(self.roles, self.spec.keys, self.spec.queries))
                with tile.each_step() as step:
                    self._step(tile, step, n, (k, v), (dq, dk, dv), partial(add_dq, step))
                    assign(n, n + 1)
                self.k.release(kv_step)
                self.v.release(kv_step)
                assign(kv_step, kv_step + 1)
            dk.scale_rows(dk.row_values(args.scale))
            for gradient, tensor in ((dk, args.dk), (dv, args.dv)):
                HalfFragment(gradient, self.dtype).store(tile.rows.of(tensor))
            self._reduce_add.finish()  # the next tile may add to the same elements, in a fixed order

    def _step(
        self,
        tile: KeyTile,
        step: Step,
        n: Expr,
        resident: tuple[SwizzledTile, ...],
        results: tuple[Accumulator, ...],
        add_dq: Callable[[], None],
    ) -> None:
        """One iteration of the main loop. Its arithmetic runs under products that were started before."""
        spec = self.spec
        q, dout = self.q, self.dout
        k, v = resident
        dq, dk, dv = results
        s, dp = (
            Accumulator(self.roles, spec.keys, spec.queries, unroll=spec.variant.unrolls_scores)
            for _ in range(2)
        )
        gradients = ScoreGradients(tile, step, self._totals_of(n), s, dp)

        for result, a, b in ((s, k, q), (dp, v, dout)):  # strips may pad one operand more than the other
            start_gemm(
                result, a.narrowed(b.tile.cols), b.arrived(n).narrowed(a.cols), transpose_b=True, clear=True
            )
        # dV can start early only if there are registers for P in both precisions.
        is_early = spec.variant.has_bare_scores and spec.queries == WGMMA_ROWS and not spec.splits_columns
        if Total.OFFSET in spec.totals:
            wait_gemm(s, pending=1)
            gradients.recompute()
            if is_early:
                start_gemm(dv, HalfFragment(s, self.dtype), dout[n])
            wait_gemm(dp, pending=1 if is_early else 0)
            gradients.differentiate()
        else:
            wait_gemm(s, dp)
            tile.mask(s, step)
            gradients.backpropagate()
        ds = HalfFragment(dp, self.dtype)
        shared_ds = self._shared["ds"][n & 1]
        if spec.splits_columns:
            HalfFragment(s, self.dtype).store(self._shared["p"][n & 1])
        elif not is_early:
            start_gemm(dv, HalfFragment(s, self.dtype), dout[n])
        ds.store(shared_ds)
        self.roles.sync_consumers()  # one per step is enough, since the tiles are double-buffered

        start_gemm(dq, shared_ds, k, transpose_a=True, clear=True)
        if spec.splits_columns:
            start_gemm(dv, self._shared["p"][n & 1], dout[n])
        start_gemm(dk, shared_ds if spec.splits_columns else ds, q[n])
        wait_gemm(dq, pending=2 if spec.splits_columns else 1)
        if not spec.splits_columns:
            dout.release(n)
        add_dq()
        wait_gemm(dk, dv)
        if spec.splits_columns:
            dout.release(n)
        q.release(n)

    def _totals_of(self, n: Expr) -> Expr:
        return self._totals + self.q.stage(n) * self.spec.totals_bytes

    def _dq_reduction(self, tile: KeyTile, dq: Accumulator) -> Callable[[Step], None]:
        """A function that adds a step's dQ to its sums. A warp's 16 rows may lie past the sequence."""
        row = dq.origin[0] + (self.roles.warp & 3) * MMA_ROWS  # of this warp, one of its warpgroup's four
        sums = tile.dq_address(row, dq.origin[1])

        def add(step: Step) -> None:
            with when(step.queries.start + row < tile.scoring.queries.length):
                self._reduce_add.add(dq, sums(step), self.spec.dim)

        return add
