"""Attention forward on the CPU.

A task has several tiles of one head's queries. They take turns at each tile of K and V, so that it is packed
once. S is computed transposed, keys by queries, so that each query has a SIMD lane.
Sparse attention with many heads to a KV head runs the same loop, on one tile of a query's heads.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.decode_tiles import DecodeTask, decode_task, locate
from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.signature import forward_parameters, panel_decode_parameters
from attention.kernels.cpu.specs import CpuForward, CpuPanelDecode, CpuSpec
from attention.kernels.cpu.steps import KeySteps, SavedStates, gather, share_of, tile_of
from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of, unpack_columns
from fused_softmax.blocks.online_softmax import Totals
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.runtime.language.tracing import Buffer, PrimFunc, program

# Stores one tile's normalised O and its statistics.
Epilogue = Callable[[QueryTile, Columns, OnlineSoftmax, Totals], None]


def forward(spec: CpuForward) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(forward_parameters(spec))
    def forward(args: Any) -> None:
        size = T.meta_var(args.tiles_per_task * spec.queries)
        with Kernel(forward_tasks(args, spec.variant, size)) as number:
            task = forward_tile(number, args, spec.variant, size)
            if task.count > 0:
                with pack.in_use():
                    _attend(spec, args, task, pack, _store)

    return forward


def panel_decode(spec: CpuPanelDecode) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(panel_decode_parameters(spec))
    def panel_decode(args: Any) -> None:
        with Kernel(args.tasks) as number, pack.in_use():
            task = decode_task(args, spec, *locate(args, number))
            _attend(spec, args, task.tile, pack, partial(_store_split, task))

    return panel_decode


@T.macro
def _attend(spec: CpuSpec, args: Any, task: QueryTile, pack: Packer, epilogue: Epilogue) -> None:
    float8 = T.meta_var(spec.variant.float8)
    dim = T.meta_var(args.v.shape[3])
    scratch = Columns(spec.queries, spec.keys)
    outs = Columns(spec.queries, spec.panel_words // spec.queries)
    states = SavedStates(spec, task.scoring.softmax_scale, OnlineSoftmax)
    tiles = tiles_in(task.count, spec.queries)
    steps = KeySteps(task.keys, task.scoring.seen_keys().start, args.keys_per_step, task)

    q = pack.as_columns(gather(args.q, task.rows, spec.max_queries), spec.queries)
    for number in T.serial(tiles):
        out = outs.part(tile_of(task, number, spec.queries).count, dim, number)
        out.zero()
        states.save(number, OnlineSoftmax(out), out)
    for step in steps.each():
        packed = steps[step]
        ahead = task.key_rows(steps.after(step))
        k = pack.along_rows(gather(args.k, task.key_rows(packed), spec.keys, float8))
        v_t = pack.transposed(gather(args.v, task.key_rows(packed), spec.keys, float8))
        next_k, next_v = [gather(tensor, ahead, spec.keys, float8) for tensor in (args.k, args.v)]
        for number in T.serial(tiles):
            tile = tile_of(task, number, spec.queries)
            keys = steps.of_tile(packed, tile)
            if keys.start < keys.stop:
                own = T.meta_var((keys.start - packed.start, keys.stop - keys.start))
                scores = scratch.part(tile.count, own[1])
                out = outs.part(tile.count, dim, number)
                q_t = q(number * spec.queries, tile.count)
                multiply(k(*own), q_t, into=panel_of(scores), prefetch=share_of(next_k, number, tiles))
                scoring = with_mask_tile(spec, tile.scoring, tile.head(0), tile.positions, keys)
                replace(tile, scoring=scoring).score(scores, keys, step)
                state = states.load(number, scores)
                state.update(scores)
                if step > 0:
                    state.rescale(out)
                states.save(number, state, scores)
                tile.apply_dropout(scores, keys)
                p_t = pack.across_lines(scores, tile.count)
                multiply(
                    v_t(*own), p_t, panel_of(out), accumulate=True, prefetch=share_of(next_v, number, tiles)
                )

    for number in T.serial(tiles):
        tile = tile_of(task, number, spec.queries)
        out = outs.part(tile.count, dim, number)
        state = states.load(number, out)
        epilogue(tile, out, state, tile.finish(state, out))


def _store(tile: QueryTile, out: Columns, state: OnlineSoftmax, totals: Totals) -> None:
    _write(out, tile.scoring.args.out, tile.rows)
    tile.store_lse(out, state, totals)


def _store_split(task: DecodeTask, _: QueryTile, out: Columns, state: OnlineSoftmax, totals: Totals) -> None:
    task.store(out, state, totals, partial(_write, out))


def _write(out: Columns, tensor: Buffer, rows: RowSet) -> None:
    unpack_columns(out, into=gather(tensor, rows, out.slots))
