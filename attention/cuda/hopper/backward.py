"""Attention backward. Each consumer warpgroup keeps 64 keys, and a helper warp adds dq to memory by TMA."""

from typing import Any

import tilelang.language as T

from attention.cuda.accumulators import Accumulator
from attention.cuda.hopper.pipelines import Pipeline, TileRing
from attention.cuda.hopper.roles import Roles, await_product
from attention.cuda.key_tiles import KeyTile, Step, add_atomically, each_key_tile
from attention.cuda.transfers import assume_aligned, pass_options, store
from attention.operands.gradients import QueryTotals, Worker, differentiate, recompute
from attention.operands.signature import backward_parameters
from attention.specs import TOTALS, HopperBackward, tile_width
from fused_softmax.blocks import MmaFragment
from fused_softmax.runtime.tracing import Expr, PrimFunc, program
from fused_softmax.runtime.wgmma import operand_tile


def backward(spec: HopperBackward) -> PrimFunc:
    @program(backward_parameters(spec), pass_options(spec))
    def backward(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.launched) as block:
            roles = Roles(spec.threads)
            assume_aligned(args.dk, args.dv, args.dq_sums, args.totals)
            worker, shared = Worker.numbered(block, args, spec.variant), Shared(spec, roles)
            if roles.is_consumer:
                roles.take_registers()
                _on_each_tile(spec, worker, shared, _consume)
            else:
                roles.give_registers()
                if roles.is_helper(0):
                    _on_each_tile(spec, worker, shared, _produce)
                if roles.is_helper(1):
                    _on_each_tile(spec, worker, shared, _add_dq)

    return backward


class Shared:
    """All that is in shared memory."""

    def __init__(self, spec: HopperBackward, roles: Roles) -> None:
        dtype, width, value_width = spec.variant.dtype, tile_width(spec.dim), tile_width(spec.value_dim)
        self.roles = roles
        self.k = TileRing(roles, 1, spec.keys, width, dtype)
        self.v = TileRing(roles, 1, spec.keys, value_width, dtype)
        self.q = TileRing(roles, spec.stages, spec.queries, width, dtype)
        self.dout = TileRing(roles, spec.stages, spec.queries, value_width, dtype)
        self.totals = TileRing(roles, spec.stages, spec.queries, TOTALS, "float32")
        self.grads = operand_tile((spec.keys, spec.queries), dtype)
        self.dq = T.alloc_shared((spec.queries, width), "float32")
        self.dq_handover = Pipeline(1, fillers=roles.consumer_warps, readers=1)


@T.macro
def _on_each_tile(spec: HopperBackward, worker: Worker, shared: Shared, work: Any) -> None:
    """The rings go on from one tile of keys to the next, so `work` gets the tiles and steps so far."""
    past_tiles, past_steps = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
    with each_key_tile(spec, worker) as tile:
        work(tile, shared, past_tiles, past_steps)
        past_tiles += 1
        past_steps += tile.steps


@T.macro
def _produce(tile: KeyTile, shared: Shared, past_tiles: Expr, past_steps: Expr) -> None:
    args = tile.scoring.args
    shared.k.load(past_tiles, args.k, tile.rows)
    shared.v.load(past_tiles, args.v, tile.rows)
    with tile.each_step() as step:
        rows = tile.query_rows(step)
        for ring, tensor in [(shared.q, args.q), (shared.totals, args.totals), (shared.dout, args.dout)]:
            ring.load(past_steps + step.number, tensor, rows)


@T.macro
def _add_dq(tile: KeyTile, shared: Shared, past_tiles: Expr, past_steps: Expr) -> None:
    sums, (rows, width) = T.meta_var((tile.scoring.args.dq_sums, shared.dq.shape))
    with tile.each_step() as step:
        slot, first, head = tile.query_rows(step).index(0)
        shared.dq_handover.wait(past_steps + step.number)
        T.atomic_add(sums[tile.dq_copy, slot, first : first + rows, head, 0:width], shared.dq, use_tma=True)
        shared.dq_handover.release(past_steps + step.number)
    T.tma_store_wait(read=False)  # the next tile adds to the same elements, and the order must be fixed


@T.macro
def _consume(tile: KeyTile, shared: Shared, past_tiles: Expr, past_steps: Expr) -> None:
    spec, args, k, v = tile.spec, tile.scoring.args, shared.k, shared.v
    dk, dv = MmaFragment(k.rows, k.width), MmaFragment(v.rows, v.width)
    dk.zero()
    dv.zero()
    for ring in [k, v]:
        ring.wait(past_tiles)
        if spec.variant.is_ragged:
            ring.clear_from(past_tiles, tile.rows.count)
    with tile.each_step() as step:
        _step(tile, shared, step, past_steps + step.number, dk, dv)

    dk.scale_rows(dk.row_values(args.scale))
    shared.roles.sync_consumers()
    T.copy(dk.buffer, k.buffer)
    T.copy(dv.buffer, v.buffer)
    shared.roles.sync_consumers()
    store(k.buffer, args.dk, tile.rows)
    store(v.buffer, args.dv, tile.rows)
    T.fence_proxy_async()
    k.release(past_tiles)
    v.release(past_tiles)


@T.macro
def _step(tile: KeyTile, shared: Shared, step: Step, n: Expr, dk: MmaFragment, dv: MmaFragment) -> None:
    """Each pass over the registers runs under a product that was started before it. Rings are at step `n`."""
    spec, scoring, roles, q, dout = tile.spec, tile.scoring, shared.roles, shared.q, shared.dout
    products, dweights, probabilities = [Accumulator(spec.keys, spec.queries) for _ in range(3)]
    weights, grads = [MmaFragment(spec.keys, spec.queries, spec.variant.dtype) for _ in range(2)]
    dq, count = Accumulator(q.rows, q.width), tile.query_rows(step).count
    if spec.variant.has("cu_seqlens_q"):
        for ring in [q, shared.totals, dout]:
            ring.clear_from(n, count)

    roles.start_product(products, shared.k.buffer, q.arrived(n), transpose_b=True, clear=True)
    roles.start_product(dweights, shared.v.buffer, dout.arrived(n), transpose_b=True, clear=True)
    stage = shared.totals.wait(n)
    await_product(products, later=1)
    tile.mask(products, step)
    for r in T.unroll(products.layout.registers):
        j, i = products.position(r)
        at, totals = step.place(tile.keys, (j, i)), QueryTotals.at(shared.totals.buffer, stage, i)
        probability, dropout = recompute(scoring, at, products[r], totals)
        probabilities[r], weights[r] = probability, probability * dropout

    roles.start_product(dv, weights.buffer, dout[n])
    await_product(dweights, later=1)
    for r in T.unroll(products.layout.registers):
        j, i = products.position(r)
        at, totals = step.place(tile.keys, (j, i)), QueryTotals.at(shared.totals.buffer, stage, i)
        recomputed = T.meta_var(
            (probabilities[r], T.Select(scoring.survives(at), scoring.survivor_scale, 0.0))
        )
        grads[r] = differentiate(scoring, at, products[r], recomputed, dweights[r], totals, add_atomically)
    shared.totals.release(n)
    shared.dq_handover.wait(n - 1)  # so no warpgroup still multiplies with the last `grads`
    T.copy(grads.buffer, shared.grads)
    T.fence_proxy_async()
    roles.sync_consumers()

    roles.start_product(dq, shared.grads, shared.k.buffer, transpose_a=True, clear=True)
    roles.start_product(dk, grads.buffer, q[n])
    await_product(dq, later=1)
    dout.release(n)
    if spec.variant.has("cu_seqlens_q"):  # the rows past this sequence are another's, which no NaN may reach
        dq.apply(lambda value, row, _: T.Select(row < count, value, 0.0))
    with shared.dq_handover.filling(n):
        dq.store_shared(shared.dq)
        T.fence_proxy_async()
    await_product(dk)
    q.release(n)
