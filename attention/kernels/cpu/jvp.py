"""Attention and its tangent on the CPU. The tasks and the tiles are the forward's, and each has a twin."""

from dataclasses import replace
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.query_tiles import QueryTile, forward_tasks, forward_tile
from attention.kernels.common.tangents import DualSoftmax, DualTile
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.signature import jvp_parameters
from attention.kernels.cpu.specs import CpuJvp
from attention.kernels.cpu.steps import KeySteps, SavedStates, gather, share_of, tile_of
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of, unpack_columns
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, program, settled, when


def jvp(spec: CpuJvp) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(jvp_parameters(spec))
    def jvp(args: Any) -> None:
        size = T.meta_var(args.tiles_per_task * spec.queries)
        with Kernel(forward_tasks(args, spec.variant, size)) as number:
            task = forward_tile(number, args, spec.variant, size)
            if task.count > 0:
                with pack.in_use():
                    _Jvp(spec, task, pack).run()

    return jvp


class _Jvp:
    def __init__(self, spec: CpuJvp, task: QueryTile, pack: Packer) -> None:
        self.spec = spec
        self.task = task
        self.pack = pack
        self.args = args = task.scoring.args
        self.tiles = settled(tiles_in(task.count, spec.queries))
        self.steps = KeySteps(task.keys, task.scoring.seen_keys().start, args.keys_per_step, task)
        self.scratch = [Columns(spec.queries, spec.keys) for _ in range(2)]
        self.outs = [Columns(spec.queries, spec.panel_words // spec.queries) for _ in range(2)]
        self.states = SavedStates(spec, task.scoring.softmax_scale, DualSoftmax)
        self.q, self.q_tangent = (
            pack.as_columns(gather(tensor, task.rows, spec.max_queries), spec.queries)
            for tensor in (args.q, args.q_tangent)
        )

    def run(self) -> None:
        spec, args = self.spec, self.args
        with T.serial(self.tiles) as number:
            out = self._out(tile_of(self.task, number, spec.queries), number)
            out.value.zero()
            out.tangent.zero()
            self.states.save(number, DualSoftmax(out.value), out.value)
        with self.steps.each() as step:
            self._step(step)
        with T.serial(self.tiles) as number:
            tile = tile_of(self.task, number, spec.queries)
            out = self._out(tile, number)
            state = self.states.load(number, out.value)
            tile.store_lse(out.value, state, state.finish_dual(tile, out))
            unpack_columns(out.value, into=gather(args.out, tile.rows, spec.queries))
            unpack_columns(out.tangent, into=gather(args.out_tangent, tile.rows, spec.queries))

    def _step(self, step: Expr) -> None:
        """Packs one tile of keys, and gives each of the task's tiles of queries its turn at it."""
        spec, args, pack = self.spec, self.args, self.pack
        packed = self.steps[step]
        tensors = args.k, args.k_tangent, args.v, args.v_tangent
        rows = [gather(tensor, self.task.key_rows(packed), spec.keys) for tensor in tensors]
        k, k_tangent = map(pack.along_rows, rows[:2])
        v_t, v_tangent_t = map(pack.transposed, rows[2:])
        ahead = [gather(tensor, self.task.key_rows(self.steps.after(step)), spec.keys) for tensor in tensors]
        with T.serial(self.tiles) as number:
            tile = tile_of(self.task, number, spec.queries)
            keys = self.steps.of_tile(packed, tile)
            with when(keys.start < keys.stop):
                own = keys.start - packed.start, keys.stop - keys.start
                queries = number * spec.queries, tile.count
                next_k, next_k_tangent, next_v, next_v_tangent = (
                    share_of(each, number, self.tiles) for each in ahead
                )
                s = DualTile(*(each.part(tile.count, own[1]) for each in self.scratch))
                multiply(k(*own), self.q(*queries), panel_of(s.value), prefetch=next_k)
                multiply(k(*own), self.q_tangent(*queries), panel_of(s.tangent), prefetch=next_k_tangent)
                multiply(k_tangent(*own), self.q(*queries), panel_of(s.tangent), accumulate=True)

                out = self._out(tile, number)
                self._softmax(tile, number, s, out, keys, step)
                p_t, weighted_t = (pack.across_lines(each, tile.count) for each in s)
                multiply(v_t(*own), p_t, panel_of(out.value), accumulate=True, prefetch=next_v)
                multiply(
                    v_tangent_t(*own), p_t, panel_of(out.tangent), accumulate=True, prefetch=next_v_tangent
                )
                multiply(v_t(*own), weighted_t, panel_of(out.tangent), accumulate=True)

    def _softmax(
        self, tile: QueryTile, number: Expr, s: DualTile, out: DualTile, keys: Span, step: Expr
    ) -> None:
        scoring = with_mask_tile(self.spec, tile.scoring, tile.head(0), tile.positions, keys)
        state = self.states.load(number, s.value)
        state.step(replace(tile, scoring=scoring), s, keys, step)
        state.rescale(out.value)
        state.rescale(out.tangent)
        self.states.save(number, state, s.value)

    def _out(self, tile: QueryTile, number: Expr) -> DualTile:
        return DualTile(*(each.part(tile.count, self.args.v.shape[3], number) for each in self.outs))
