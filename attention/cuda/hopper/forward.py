"""Attention forward. Consumers take turns on the tensor cores, and exponentiate while they multiply."""

from typing import Any

import tilelang.language as T

from attention.cuda.hopper.pipelines import TileRing
from attention.cuda.hopper.roles import Roles, await_product, pin
from attention.cuda.streams import KeyTiles
from attention.cuda.transfers import assume_aligned, pass_options, store
from attention.operands.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.operands.signature import forward_parameters
from attention.specs import HopperForward, tile_width
from fused_softmax.blocks import MmaFragment, OnlineSoftmax
from fused_softmax.runtime.tracing import PrimFunc, program


def forward(spec: HopperForward) -> PrimFunc:
    @program(forward_parameters(spec), pass_options(spec))
    def forward(args: Any) -> None:
        with T.Kernel(forward_tasks(args, spec.variant, spec.queries), threads=spec.launched) as block:
            roles = Roles(spec.threads)
            assume_aligned(args.out)
            tile = forward_tile(block, args, spec.variant, spec.queries)
            rings = Rings(spec, roles, tile)
            if roles.is_consumer:
                roles.take_registers()
                _consume(spec, roles, tile, rings)
            else:
                roles.give_registers()
                if roles.is_helper(0):
                    _produce(args, tile, rings)

    return forward


class Rings(KeyTiles):
    def __init__(self, spec: HopperForward, roles: Roles, tile: QueryTile) -> None:
        super().__init__(tile, spec.keys)
        dtype = spec.variant.dtype
        self.q = TileRing(roles, 1, spec.queries, tile_width(spec.dim), dtype)
        self.k = TileRing(roles, spec.stages, spec.keys, tile_width(spec.dim), dtype)
        self.v = TileRing(roles, spec.stages, spec.keys, tile_width(spec.value_dim), dtype)


@T.macro
def _produce(args: Any, tile: QueryTile, rings: Rings) -> None:
    """In the order of use: keys run one step ahead of values."""
    if rings.count > 0:
        rings.q.load(0, args.q, tile.rows)
        rings.k.load(0, args.k, rings.rows(0))
    for step in T.serial(rings.count):
        if step + 1 < rings.count:
            rings.k.load(step + 1, args.k, rings.rows(step + 1))
        rings.v.load(step, args.v, rings.rows(step))


@T.macro
def _consume(spec: HopperForward, roles: Roles, tile: QueryTile, rings: Rings) -> None:
    scores = MmaFragment(spec.queries, spec.keys)
    weights = MmaFragment(spec.queries, spec.keys, spec.variant.dtype)
    out = MmaFragment(spec.queries, tile_width(spec.value_dim))
    out.zero()
    state = OnlineSoftmax(scores, tile.scoring.softmax_scale)

    if rings.count > 0:
        roles.start_turns()
        roles.start_product(scores, rings.q.arrived(0), rings.k.arrived(0), transpose_b=True, clear=True)
        await_product(scores)
        _softmax(tile, rings, 0, scores, state)
        scores.copy_to(weights)

        for step in T.serial(1, rings.count):
            roles.await_turn()
            roles.start_product(scores, rings.q[0], rings.k[step], transpose_b=True, clear=True)
            roles.start_product(out, weights.buffer, rings.v.arrived(step - 1))
            roles.pass_turn()
            await_product(scores, later=1)
            _softmax(tile, rings, step, scores, state)
            await_product(out)
            rings.v.release(step - 1)
            scores.copy_to(weights)
            state.rescale(out)

        last = rings.count - 1
        if spec.variant.is_ragged:
            rings.v.clear_from(last, rings.rows(last).count)
        roles.start_product(out, weights.buffer, rings.v.arrived(last))
        await_product(out)

    totals = tile.finish(state, out)
    roles.sync_consumers()
    T.copy(out.buffer, rings.q.buffer)
    roles.sync_consumers()
    store(rings.q.buffer, tile.scoring.args.out, tile.rows)
    tile.store_totals(out, state, totals)


@T.macro
def _softmax(tile: QueryTile, rings: Rings, step: Any, scores: MmaFragment, state: OnlineSoftmax) -> None:
    rings.k.release(step)
    tile.score(scores, rings.span(step), step)
    state.update(scores)
    tile.drop_out(scores, rings.span(step))
    # ptxas would hoist the wait for the product in flight above all this, but it moves nothing across a loop.
    pin(scores)
    rings.k.wait(T.min(step + 1, rings.count - 1))
