"""Attention forward and decode. Consumers take turns on the tensor cores, and exponentiate meanwhile."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile, decode_tasks, decode_tile, query_tile
from attention.kernels.common.signature import decode_parameters, forward_parameters
from attention.kernels.sm80.decode import store_partial
from attention.kernels.sm80.streams import KeyTiles
from attention.kernels.sm80.transfers import PASS_OPTIONS, assume_aligned
from attention.kernels.sm90.block import Block
from attention.kernels.sm90.loads import row_address
from attention.kernels.sm90.schedule import counter, schedule_tiles
from attention.kernels.specs import HopperDecode, HopperForward, HopperSpec
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.sm90.copies import store_rows
from fused_softmax.blocks.sm90.roles import PingPong
from fused_softmax.blocks.sm90.scheduler import Task
from fused_softmax.blocks.sm90.softmax import ConditionalSoftmax
from fused_softmax.blocks.sm90.wgmma import Accumulator, HalfFragment, await_product, start_product
from fused_softmax.runtime.tracing import Expr, PrimFunc, assign, program, rolled, variable, when

Store = Callable[[Accumulator, ConditionalSoftmax, Totals], None]


def forward(spec: HopperForward) -> PrimFunc:
    @program(forward_parameters(spec), PASS_OPTIONS)
    def forward(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.launched):
            _Forward(spec, args).start()

    return forward


def decode(spec: HopperDecode) -> PrimFunc:
    @program(decode_parameters(spec), PASS_OPTIONS)
    def decode(args: Any) -> None:
        with T.Kernel(args.blocks, threads=spec.launched):
            assume_aligned(args.outs)
            _Decode(spec, args).start()

    return decode


class _Forward(Block):
    def __init__(self, spec: HopperSpec, args: Any) -> None:
        super().__init__(spec, args, spare_registers=spec.value_dim <= 64 and spec.keys <= 128)
        self.q, self.k, self.v = (self.pipelines[name] for name in "qkv")

    def start(self) -> None:
        loaders = [partial(self._load_keys, name) for name in "kv"]
        self.run(self._consume, [self._load_queries, *loaders, self.deal])

    def deal(self) -> None:
        queries, heads = self.args.q.shape[1:3]
        tiles = tiles_in(queries, self.spec.queries)
        schedule_tiles(self.scheduler, self.spec, self.args, (self.args.batch, heads, tiles))

    def tile(self, task: Task) -> tuple[QueryTile, Store]:
        tile = query_tile(self.args, self.spec.variant, self.spec.queries, *task)

        def store(out: Accumulator, state: ConditionalSoftmax, totals: Totals) -> None:
            rounded = HalfFragment(out, self.spec.variant.dtype).convert()
            store_rows(rounded, row_address(self.args.out, tile.rows), tile.count, self.spec.value_dim)
            tile.store_totals(out, state, totals)

        return tile, store

    def _load_queries(self) -> None:
        loader = self.loader("q", is_ragged=False)  # a row past the end affects no other
        with self.scheduler.each_task() as task:
            tile, _ = self.tile(task)
            with when(KeyTiles(tile, self.spec.keys).count > 0):
                if isinstance(self.spec, HopperDecode):
                    loader.gather(tile.rows)
                else:
                    loader.load(tile.scoring.queries, tile.positions.start, tile.head(0))

    def _load_keys(self, name: str) -> None:
        loader = self.loader(name, self.spec.variant.is_ragged)
        with self.scheduler.each_task(sets_pace=name == "k") as task:
            tile, _ = self.tile(task)
            keys = KeyTiles(tile, self.spec.keys)
            with rolled(keys.count) as step:
                loader.load(tile.scoring.keys, keys.span(step).start, tile.kv_head)

    def _consume(self) -> None:
        past_tiles, past_steps = variable(0), variable(0)
        with PingPong(self.roles) as turns, self.scheduler.each_task() as task:
            tile, store = self.tile(task)
            keys = KeyTiles(tile, self.spec.keys)
            scores = Accumulator(self.roles, self.spec.queries, self.spec.keys, self.spec.variant.is_costly)
            out = Accumulator(self.roles, self.spec.queries, self.v.tile.width)
            state = ConditionalSoftmax(scores, tile.scoring.softmax_scale)
            out.zero()
            with when(keys.count > 0):
                self._attend(turns, keys, past_tiles, past_steps, scores, out, state)
                assign(past_tiles, past_tiles + 1)
            store(out, state, tile.finish(state, out, state.catch_up()))

    def _attend(
        self,
        turns: PingPong,
        keys: KeyTiles,
        past_tiles: Expr,
        n: Expr,
        scores: Accumulator,
        out: Accumulator,
        state: ConditionalSoftmax,
    ) -> None:
        """Moves `n`, the step of the pipelines for keys and values, past this tile's."""
        q, k, v, weights = self.q, self.k, self.v, HalfFragment(scores, self.spec.variant.dtype)

        def softmax(step: Expr, n: Expr) -> None:
            k.release(n)
            span = keys.span(step)
            keys.tile.score(scores, span, step)
            state.update(scores)
            keys.tile.drop_out(scores, span)
            # Without a branch that needs the sums, ptxas puts the softmax after the wait that it should hide.
            with when((step + 1 < keys.count) & state.has_summed()):
                k.wait(n + 1)

        start_product(scores, q.arrived(past_tiles), k.arrived(n), transpose_b=True, clear=True)
        await_product(scores)
        softmax(0, n)
        weights.convert()
        with rolled(keys.count - 1) as previous:
            with turns.turn():
                start_product(scores, q[past_tiles], k[n + 1], transpose_b=True, clear=True)
                start_product(out, weights, v.arrived(n))
            await_product(scores, later=1)
            softmax(previous + 1, n + 1)
            await_product(out)
            v.release(n)
            weights.convert()
            state.rescale(out)
            assign(n, n + 1)
        q.release(past_tiles)
        start_product(out, weights, v.arrived(n))
        await_product(out)
        v.release(n)
        assign(n, n + 1)


class _Decode(_Forward):
    def deal(self) -> None:
        self.scheduler.run(
            decode_tasks(self.args, self.spec.queries),
            lambda number: nullcontext((number,)),
            counter(self.args),
        )

    def tile(self, task: Task) -> tuple[QueryTile, Store]:
        spec = self.spec
        tile, entry, first = decode_tile(task[0], self.args, spec.variant, spec.queries, spec.keys)
        return tile, lambda out, _, totals: store_partial(tile, out, totals, entry, first)
