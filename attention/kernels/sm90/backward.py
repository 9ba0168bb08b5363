"""Attention backward. A tile of keys stays, with dk and dv, while the queries pass. Scores are transposed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.gradients import Worker
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.signature import backward_parameters
from attention.kernels.sm80.key_tiles import KeyTile, Step, each_key_tile
from attention.kernels.sm80.transfers import PASS_OPTIONS
from attention.kernels.sm90.block import Block
from attention.kernels.sm90.loads import row_address
from attention.kernels.sm90.schedule import schedule_tiles
from attention.kernels.sm90.score_gradients import ScoreGradients
from attention.kernels.sm90.workspace import first_in_workspace
from attention.kernels.specs import HopperBackward
from fused_softmax.blocks import Span
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.scalars import minimum
from fused_softmax.blocks.sm90.copies import load_bytes, store_rows, store_tile
from fused_softmax.blocks.sm90.reductions import GlobalAdder
from fused_softmax.blocks.sm90.scheduler import Task
from fused_softmax.blocks.sm90.shared import SwizzledTile, fence_proxy_async
from fused_softmax.blocks.sm90.wgmma import Accumulator, HalfFragment, await_product, start_product
from fused_softmax.runtime.inline_ptx import global_address
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, assign, program, settled, variable, when


def backward(spec: HopperBackward) -> PrimFunc:
    @program(backward_parameters(spec), PASS_OPTIONS)
    def backward(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.launched):
            _Backward(spec, args).start()

    return backward


class _Backward(Block):
    spec: HopperBackward

    def __init__(self, spec: HopperBackward, args: Any) -> None:
        super().__init__(spec, args)
        self.q, self.k, self.v, self.dout = (self.pipelines[name] for name in ("q", "k", "v", "dout"))
        self._exchanged = {
            name: SwizzledTile.allocate(self.memory, *tile, spec.variant.dtype)
            for name, tile in spec.tiles.items()
            if name not in self.pipelines
        }
        self._totals_bytes = 4 * spec.queries * len(spec.totals)
        self._totals = self.memory.allocate(spec.stages * self._totals_bytes)
        self._adder = GlobalAdder(self.roles, self.memory, spec.staged_dq_bytes)

    def start(self) -> None:
        grid = self.args.batch_workers, self.args.head_workers, self.args.splits
        deal = partial(schedule_tiles, self.scheduler, self.spec, self.args, grid, self._tasks_of)
        loaders = [partial(self._load_queries, name) for name in ("q", "dout")]
        self.run(self._consume, [*loaders, self._load_keys, deal])

    @contextmanager
    def _tasks_of(self, place: Task) -> Iterator[Task]:
        """A worker's tiles go to one block, in order. Unless that order matters, it has only one."""
        batch, head, split = place
        with each_key_tile(self.spec, Worker(self.args, self.spec.variant, split, batch, head)) as tile:
            yield tile.scoring.batch, tile.kv_head, tile.keys.start

    @contextmanager
    def _each_tile(self, sets_pace: bool = False) -> Iterator[KeyTile]:
        with self.scheduler.each_task(sets_pace) as (batch, kv_head, start):
            scoring = Scoring.of(self.args, self.spec.variant, batch)
            keys = Span(start, settled(minimum(start + self.spec.keys, scoring.keys.length)))
            yield KeyTile(self.spec, scoring, kv_head, keys)

    def _load_keys(self) -> None:
        loaders = [self.loader(name, self.spec.variant.is_ragged) for name in "kv"]
        with self._each_tile() as tile, when(tile.steps > 0):
            for loader in loaders:
                loader.load(tile.scoring.keys, tile.keys.start, tile.kv_head)

    def _load_queries(self, name: str) -> None:
        """The totals share the stages of q."""
        loader = self.loader(name, self.spec.variant.has("cu_seqlens_q"))
        with self._each_tile(sets_pace=name == "q") as tile:
            totals = self._in_workspace(tile, self.args.totals, (), self.spec.queries, len(self.spec.totals))
            with tile.each_step() as step:
                n = settled(loader.step)
                loader.load(
                    tile.scoring.queries, step.queries.start, step.head, self._totals_bytes * (name == "q")
                )
                if name == "q":
                    load_bytes(self._totals_of(n), totals(step), self._totals_bytes, self.q.full(n))

    def _consume(self) -> None:
        args, past_tiles, n = self.args, variable(0), variable(0)
        with self._each_tile() as tile:
            dk, dv = (Accumulator(self.roles, self.spec.keys, x.tile.width) for x in (self.q, self.dout))
            dk.zero()
            dv.zero()
            with when(tile.steps > 0):
                k, v = self.k.arrived(past_tiles), self.v.arrived(past_tiles)
                dq = Accumulator(self.roles, self.spec.queries, k.width)
                add_dq = self._adder_of(tile, dq)
                if self.spec.variant.is_plain:
                    tile.hoist_mask(Accumulator(self.roles, self.spec.keys, self.spec.queries))
                with tile.each_step() as step:
                    self._step(tile, step, n, (k, v), (dq, dk, dv), partial(add_dq, step))
                    assign(n, n + 1)
                self.k.release(past_tiles)
                self.v.release(past_tiles)
                assign(past_tiles, past_tiles + 1)
            dk.scale_rows(dk.row_values(args.scale))
            for gradient, tensor in ((dk, args.dk), (dv, args.dv)):
                rounded = HalfFragment(gradient, self.spec.variant.dtype).convert()
                store_rows(rounded, row_address(tensor, tile.rows), tile.rows.count, int(tensor.shape[-1]))
            self._adder.finish()  # the next tile may add to the same elements, and the order must be fixed

    def _step(
        self,
        tile: KeyTile,
        step: Step,
        n: Expr,
        resident: tuple[SwizzledTile, ...],
        results: tuple[Accumulator, ...],
        add_dq: Callable[[], None],
    ) -> None:
        """Each pass over the registers runs under a product that was started before it."""
        spec, q, dout, (k, v), (dq, dk, dv) = self.spec, self.q, self.dout, resident, results
        scores, dweights = (
            Accumulator(self.roles, spec.keys, spec.queries, spec.variant.is_costly) for _ in range(2)
        )
        weights, grads = (HalfFragment(source, spec.variant.dtype) for source in (scores, dweights))
        gradients = ScoreGradients(tile, step, self._totals_of(n), scores, dweights)

        start_product(scores, k, q.arrived(n), transpose_b=True, clear=True)
        start_product(dweights, v, dout.arrived(n), transpose_b=True, clear=True)
        # dv can start early only if there are registers for the weights in both precisions.
        is_early = spec.variant.is_plain and spec.queries == 64 and not spec.in_strips
        if "offset" in spec.totals:
            await_product(scores, later=1)
            gradients.recompute()
            if is_early:
                start_product(dv, weights.convert(), dout[n])
            await_product(dweights, later=int(is_early))
            gradients.differentiate()
        else:
            await_product(scores, dweights)
            gradients.backpropagate()
        grads.convert()
        if spec.in_strips:
            store_tile(weights.convert(), self._exchanged["weights"].at(n & 1))
        elif not is_early:
            start_product(dv, weights.convert(), dout[n])
        all_grads = self._exchanged["grads"].at(n & 1)
        store_tile(grads, all_grads)
        fence_proxy_async()
        self.roles.sync_consumers()  # one for each step is enough, since steps take turns between two buffers

        start_product(dq, all_grads, k, transpose_a=True, clear=True)
        if spec.in_strips:
            start_product(dv, self._exchanged["weights"].at(n & 1), dout[n])
        start_product(dk, all_grads if spec.in_strips else grads, q[n])
        await_product(dq, later=1 + spec.in_strips)
        if not spec.in_strips:
            dout.release(n)
        add_dq()
        await_product(dk, dv)
        if spec.in_strips:
            dout.release(n)
        q.release(n)

    def _totals_of(self, n: Expr) -> Expr:
        return self._totals + self.q.stage(n) * self._totals_bytes

    def _adder_of(self, tile: KeyTile, dq: Accumulator) -> Callable[[Step], None]:
        """What adds a step's dq to its sums. A warp has part of one band, which may lie past the sequence."""
        dim, row = self.spec.dim, dq.origin[0] + (self.roles.warp & 3) * MMA_ROWS
        offset = row * dim + dq.origin[1] * MMA_ROWS
        sums = self._in_workspace(tile, self.args.dq_sums, (tile.dq_copy,), MMA_ROWS, dim, offset)

        def add(step: Step) -> None:
            with when(step.queries.start + row < tile.scoring.queries.length):
                self._adder.add(dq, sums(step), dim)

        return add

    def _in_workspace(
        self, tile: KeyTile, tensor: Buffer, copy: tuple[Expr, ...], size: int, floats: int, offset: Expr = 0
    ) -> Callable[[Step], Expr]:
        """A step's address in `tensor`, whose pieces are `size` queries of `floats` each."""
        scoring, is_packed = tile.scoring, self.spec.variant.has("cu_seqlens_q")
        earlier = first_in_workspace(scoring.queries, scoring.batch, is_packed, size)
        first = settled(global_address(tensor, *copy, scoring.queries.slot, 0, earlier, offset))

        def address(step: Step) -> Expr:
            elements = step.head * tensor.strides[-3] + T.Cast("int64", step.queries.start) * floats
            return first + T.Cast("uint64", 4 * elements)

        return address
