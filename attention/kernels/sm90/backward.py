"""Attention backward. A block keeps K, V, dK and dV of one tile, and loops over the queries.

S, P, dP and dS are transposed: keys by queries.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import Worker
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.signature import backward_parameters
from attention.kernels.gpu.key_tiles import KeyTile, Step, each_key_tile
from attention.kernels.gpu.score_gradients import ScoreGradients
from attention.kernels.sm90.block import Block, Loader
from attention.kernels.sm90.schedule import schedule_tiles
from attention.kernels.specs import HopperBackward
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
    @gpu_program(backward_parameters(spec))
    def backward(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.block_threads):
            _Backward(spec, args).start()

    return backward


class _Backward(Block):
    spec: HopperBackward

    def __init__(self, spec: HopperBackward, args: Any) -> None:
        super().__init__(spec, args)
        self.q, self.k, self.v, self.dout = (self.pipelines[name] for name in ("q", "k", "v", "dout"))
        self._shared_ds, *self._shared_p = (  # P is shared only between strips
            SwizzledTile(self.roles, rows, cols, self.dtype, stages=stages, swizzle=2 * line)
            for name, (stages, (rows, cols, line)) in spec.tiles.items()
            if name not in self.pipelines
        )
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
        loaders = [Loader(self, name, self.spec.variant.is_ragged) for name in "kv"]
        with self._each_tile() as tile, when(tile.steps > 0):
            seen = tile.scoring.seen_keys()
            for loader in loaders:
                loader.load(tile.scoring.keys, tile.keys.start, tile.kv_head, seen=seen)

    def _load_queries(self, name: str) -> None:
        """Loads Q or dO. The queries' totals arrive in Q's stages."""
        loader = Loader(self, name, self.spec.variant.has("cu_seqlens_q"))
        with self._each_tile(holds_task=name == "q") as tile:
            totals = tile.totals_address(len(self.spec.totals))
            with tile.each_step() as step:
                n = settled(loader.step)
                loader.load(
                    tile.scoring.queries,
                    step.queries.start,
                    step.head,
                    self.spec.totals_bytes * (name == "q"),
                )
                if name == "q":
                    load_bytes(self._totals_of(n), totals(step), self.spec.totals_bytes, self.q.full(n))

    def _consume(self) -> None:
        args, kv_step, n = self.args, variable(0), variable(0)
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
        spec, q, dout, (k, v), (dq, dk, dv) = self.spec, self.q, self.dout, resident, results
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
        is_early = spec.variant.has_bare_scores and spec.queries == 64 and not spec.splits_columns
        if "offset" in spec.totals:
            wait_gemm(s, pending=1)
            gradients.recompute()
            if is_early:
                start_gemm(dv, HalfFragment(s, self.dtype), dout[n])
            wait_gemm(dp, pending=int(is_early))
            gradients.differentiate()
        else:
            wait_gemm(s, dp)
            tile.mask(s, step)
            gradients.backpropagate()
        ds, shared_ds = HalfFragment(dp, self.dtype), self._shared_ds[n & 1]
        if spec.splits_columns:
            HalfFragment(s, self.dtype).store(self._shared_p[0][n & 1])
        elif not is_early:
            start_gemm(dv, HalfFragment(s, self.dtype), dout[n])
        ds.store(shared_ds)
        self.roles.sync_consumers()  # one for each step is enough, since the tiles are double-buffered

        start_gemm(dq, shared_ds, k, transpose_a=True, clear=True)
        if spec.splits_columns:
            start_gemm(dv, self._shared_p[0][n & 1], dout[n])
        start_gemm(dk, shared_ds if spec.splits_columns else ds, q[n])
        wait_gemm(dq, pending=1 + spec.splits_columns)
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
        dim, row = self.spec.dim, dq.origin[0] + (self.roles.warp & 3) * MMA_ROWS
        sums = tile.dq_address(row, dq.origin[1])

        def add(step: Step) -> None:
            with when(step.queries.start + row < tile.scoring.queries.length):
                self._reduce_add.add(dq, sums(step), dim)

        return add
