"""Attention forward and decode on Hopper.

A task is a tile of queries, or in decode a tile of packed GQA rows and one split of the keys. A persistent
block takes one task after another, and each of its warps has one role:

    scheduler warp       takes the next task, and hands it to the others
    three producers      load Q, K and V into pipelines, by TMA
    widening warpgroup   converts K and V to q's dtype, if the cache has 8 bits
    consumer warpgroups  have 64 rows of S and O each, or in a wide head half of O's columns

The consumers ping-pong: one's softmax runs under another's products.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import poison_if_bad
from attention.kernels.common.decode_tiles import decode_task, decode_tasks, locate
from attention.kernels.common.query_tiles import QueryTile, query_tile
from attention.kernels.gpu.diagonals import score
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.mask_entries import KEY_AXIS, reading_along
from attention.kernels.gpu.signature import signature
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm90.block import Block, Loader, persistent_parameters
from attention.kernels.sm90.schedule import counter, schedule_tiles
from attention.kernels.sm90.specs import HopperDecode, HopperForward, HopperSpec
from fused_softmax.blocks.conditional_softmax import ConditionalSoftmax
from fused_softmax.blocks.lanes import WARPGROUP
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.sm90 import Accumulator, HalfFragment, PingPong, start_gemm, wait_gemm
from fused_softmax.blocks.sm90.fragments import ReplicatedAccumulator
from fused_softmax.blocks.sm90.handover import Handover
from fused_softmax.blocks.sm90.scheduler import Task
from fused_softmax.blocks.sm90.widening import WIDENING_WARPS, WidenedPipeline
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, rolled, settled, variable, when

Epilogue = Callable[[Accumulator, ConditionalSoftmax, Totals], None]


def forward(spec: HopperForward) -> PrimFunc:
    @gpu_program(persistent_parameters() | signature(spec).forward())
    def forward(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.block_threads):
            _Forward(spec, args).start()

    return forward


def decode(spec: HopperDecode) -> PrimFunc:
    @gpu_program(persistent_parameters() | signature(spec).decode())
    def decode(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.block_threads):
            _Decode(spec, args).start()

    return decode


def _producer_registers(spec: HopperSpec) -> int | None:
    """Returns the registers per producer thread, or None for the default. The consumers get the rest."""
    consumers_have_spare = spec.value_dim <= 64 and spec.keys <= 128 and spec.threads == 2 * WARPGROUP
    if consumers_have_spare or spec.is_wide:
        return 40  # the max that leaves two consumers 232 each
    if spec.variant.float8:
        return 120  # they convert 8-bit tiles as well as load them
    return None


class _Forward(Block):
    def __init__(self, spec: HopperSpec, args: Any) -> None:
        super().__init__(spec, args, _producer_registers(spec))
        self._widened = {
            name: self._pipeline(shape, WidenedPipeline) for name, shape in spec.computed_tiles.items()
        }
        operands = self.pipelines | self._widened
        self.q = operands["q"]
        self.k = operands["k"]
        self.v = self.k if spec.variant.latent else operands["v"]
        if spec.is_wide:
            self._handover = Handover(self.roles, spec.handover_bytes)

    def start(self) -> None:
        loaders = [partial(self._load_keys, name) for name in self.spec.cached_dims]
        wideners = [self._widen_keys] * WIDENING_WARPS if self._widened else []
        self.roles.run(self._consume, *wideners, self._load_queries, *loaders, self.schedule)

    def schedule(self) -> None:
        queries, heads = self.args.q.shape[1:3]
        tiles = tiles_in(queries, self.spec.queries)
        schedule_tiles(self.scheduler, self.spec, self.args, (self.args.batch, heads, tiles))

    def tile(self, task: Task) -> tuple[QueryTile, Epilogue]:
        tile = query_tile(self.args, self.spec.variant, self.spec.queries, *task)

        def epilogue(out: Accumulator, state: ConditionalSoftmax, totals: Totals) -> None:
            HalfFragment(out, self.dtype).store(tile.rows.of(self.args.out))
            tile.store_lse(out, state, totals)

        return tile, epilogue

    def _load_queries(self) -> None:
        loader = Loader(self, "q", is_ragged=False)  # a row past the end affects no other
        with self.scheduler.each_task() as task:
            tile, _ = self.tile(task)
            with when(KeySteps(tile, self.spec.keys).count > 0):
                if isinstance(self.spec, HopperDecode):
                    loader.gather(tile.rows)
                else:
                    loader.load(tile.scoring.queries, tile.positions.start, tile.head(0))

    def _load_keys(self, name: str) -> None:
        loader = Loader(self, name, self.spec.variant.is_ragged)
        with self.scheduler.each_task(holds_task=name == "k") as task:
            tile, _ = self.tile(task)
            keys = KeySteps(tile, self.spec.keys)
            seen = tile.scoring.seen_keys()  # wider than the tile's own, so that few loads need cp.async
            with rolled(keys.count) as step:
                loader.load(tile.scoring.keys, keys.span(step).start, tile.kv_head, seen=seen)

    def _widen_keys(self) -> None:
        n = variable(0)
        with self.scheduler.each_task() as task, rolled(KeySteps(self.tile(task)[0], self.spec.keys).count):
            for name, widened in self._widened.items():
                widened.fill(n, self.pipelines[name], self.spec.variant.float8)
            assign(n, n + 1)

    def _consume(self) -> None:
        spec = self.spec
        q_step, kv_step = variable(0), variable(0)
        with PingPong(self.roles) as ping_pong, self.scheduler.each_task() as task:
            tile, epilogue = self.tile(task)
            tile = replace(tile, scoring=reading_along(KEY_AXIS, tile.scoring))
            keys = KeySteps(tile, self.spec.keys)
            kind = ReplicatedAccumulator if spec.is_wide else Accumulator
            attend = self._attend_wide if spec.is_wide else self._attend
            s = kind(self.roles, spec.queries, spec.keys, unroll=spec.variant.unrolls_scores)
            out = Accumulator(
                self.roles, spec.queries, spec.value_dim if spec.variant.latent else self.v.tile.cols
            )
            state = ConditionalSoftmax(s, tile.scoring.softmax_scale)
            out.zero()
            with when(keys.count > 0):
                attend(ping_pong, keys, q_step, kv_step, s, out, state)
                assign(q_step, q_step + 1)
            poison_if_bad(tile, state)
            epilogue(out, state, tile.finish(state, out, state.finalise_max()))

    def _attend(
        self,
        ping_pong: PingPong,
        keys: KeySteps,
        q_step: Expr,
        n: Expr,
        s: Accumulator,
        out: Accumulator,
        state: ConditionalSoftmax,
    ) -> None:
        """The main loop of one tile of queries. It advances `n`, the step of the K and V pipelines."""
        q, k, v = self.q, self.k, self.v

        def softmax(step: Expr, n: Expr) -> None:
            k.release(n)
            _softmax(keys, step, s, state)
            # Without a branch that needs the sums, ptxas puts the softmax after the wait that it should hide.
            with when((step + 1 < keys.count) & state.depends_on_sums()):
                k.wait(n + 1)

        start_gemm(s, q.arrived(q_step), k.arrived(n), transpose_b=True, clear=True)
        wait_gemm(s)
        softmax(0, n)
        p = HalfFragment(s, self.dtype)
        with rolled(keys.count - 1) as previous:
            with ping_pong.turn():
                start_gemm(s, q[q_step], k[n + 1], transpose_b=True, clear=True)
                start_gemm(out, p, v.arrived(n))
            wait_gemm(s, pending=1)
            softmax(previous + 1, n + 1)
            wait_gemm(out)
            v.release(n)
            p.update()
            state.rescale(out)
            assign(n, n + 1)
        q.release(q_step)
        start_gemm(out, p, v.arrived(n))
        wait_gemm(out)
        v.release(n)
        assign(n, n + 1)

    def _attend_wide(
        self,
        ping_pong: PingPong,
        keys: KeySteps,
        q_step: Expr,
        n: Expr,
        s: Accumulator,
        out: Accumulator,
        state: ConditionalSoftmax,
    ) -> None:
        """The first consumer computes S and the softmax, and hands P on. Each has half of O's columns.

        Shared memory has room for one step's keys beside those that are loading, so steps cannot overlap.
        """
        q, k, v = self.q.arrived(q_step), self.k, self.v
        with rolled(keys.count) as step:
            k.wait(n)
            s.zero()  # so that no register of S or P lives from one step to the next
            p = HalfFragment(s, self.dtype)
            with when(self.roles.warpgroup == 0):
                start_gemm(s, q, k[n], transpose_b=True, clear=True)
                wait_gemm(s)
            if v is not k:
                k.release(n)
            with when(self.roles.warpgroup == 0):
                _softmax(keys, step, s, state)
                p.update()
            self._handover.copy(ping_pong, p.buffer, *state.rescaling)
            state.rescale(out)
            start_gemm(out, p, v.arrived(n).narrowed(out.shape[1]))
            wait_gemm(out)
            v.release(n)
            assign(n, n + 1)
        self.q.release(q_step)
        self._handover.copy(ping_pong, *state.progress)


class _Decode(_Forward):
    def schedule(self) -> None:
        count = settled(decode_tasks(self.args))
        self.scheduler.hand_out(
            count, lambda number: nullcontext(locate(self.args, number)), counter(self.args)
        )

    def tile(self, task: Task) -> tuple[QueryTile, Epilogue]:
        own = decode_task(self.args, self.spec, *task[:2])
        return own.tile, lambda out, *results: own.store(out, *results, partial(store_rows, out))


def _softmax(keys: KeySteps, step: Expr, s: Accumulator, state: ConditionalSoftmax) -> None:
    """Turns Q K^T into P, in place."""
    span = keys.span(step)
    score(keys.tile, s, span, step)
    state.update(s)
    keys.tile.apply_dropout(s, span)
