"""The tangent of attention's backward on the CPU. It divides its work, and sums, as the backward does."""

from dataclasses import fields, replace
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.gradients import Worker
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.tangents import DualTile, DualTotals, backpropagate_dual
from attention.kernels.cpu.key_sums import KeySums, add_to_element, chunk_steps
from attention.kernels.cpu.learned_sums import LearnedSums
from attention.kernels.cpu.mask_tiles import patch_of, with_mask_tile
from attention.kernels.cpu.signature import hvp_parameters
from attention.kernels.cpu.specs import CpuHvp
from attention.kernels.cpu.steps import gather, share_of, tile_of
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of, unpack_columns
from fused_softmax.blocks.cpu.tiles import whole_vectors
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.formulas.dual import Dual
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, program, settled, when


def hvp(spec: CpuHvp) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(hvp_parameters(spec))
    def hvp(args: Any) -> None:
        with Kernel(Worker.count(args)) as number, pack.in_use():
            worker = Worker.numbered(number, args, spec.variant)
            with worker.each_run(args.tiles_per_task * spec.queries) as run:
                _Hvp(spec, pack, run, worker.split, number).run()

    return hvp


class _Hvp:
    """One run of queries. It adds to copy `split` of the sums, and to copy `task` of `dcaptured`."""

    def __init__(self, spec: CpuHvp, pack: Packer, run: QueryTile, split: Expr, task: Expr) -> None:
        self.spec = spec
        self.pack = pack
        self.queries = run
        self.split = split
        self.task = task
        self.args = args = run.scoring.args
        self.tiles = settled(tiles_in(run.count, spec.queries))
        self.steps = chunk_steps(run)
        self.totals = [self._per_query(getattr(args, field.name)) for field in fields(DualTotals)]
        self.scratch = [Columns(spec.queries, spec.keys) for _ in range(4)]
        self.dqs = Columns(spec.queries, spec.panel_words // spec.queries)
        rows = [gather(tensor, run.rows, spec.max_queries) for tensor in (args.q, args.q_tangent, args.dout)]
        self.q, self.q_tangent, self.dout = map(pack.across_rows, rows)
        self.q_t, self.q_tangent_t, self.dout_t = (pack.as_columns(each, spec.queries) for each in rows)

    def run(self) -> None:
        spec = self.spec
        with T.serial(self.tiles) as number:
            self._dq(tile_of(self.queries, number, spec.queries), number).zero()
        with self.steps.each() as step:
            self._step(step)
        with T.serial(self.tiles) as number:
            tile = tile_of(self.queries, number, spec.queries)
            unpack_columns(self._dq(tile, number), into=gather(self.args.dq, tile.rows, spec.queries))

    def _step(self, step: Expr) -> None:
        """Packs one tile of keys, and gives each of the run's tiles of queries its turn at it."""
        spec, args, pack, run = self.spec, self.args, self.pack, self.queries
        packed = self.steps[step]
        tensors = args.k, args.k_tangent, args.v, args.v_tangent
        rows, ahead = (
            [gather(tensor, run.scoring.keys.rows(keys, run.kv_head), spec.keys) for tensor in tensors]
            for keys in (packed, self.steps.after(step))
        )
        k, k_tangent, v, v_tangent = map(pack.along_rows, rows)
        k_t, k_tangent_t = map(pack.transposed, rows[:2])
        with T.serial(self.tiles) as number:
            tile = tile_of(run, number, spec.queries)
            keys = self.steps.of_tile(packed, tile)
            with when(keys.start < keys.stop):
                own = keys.start - packed.start, keys.stop - keys.start
                queries = number * spec.queries, tile.count
                next_k, next_k_tangent, next_v, next_v_tangent = (
                    share_of(each, number, self.tiles) for each in ahead
                )
                parts = [each.part(tile.count, own[1]) for each in self.scratch]
                s, dp = DualTile(*parts[:2]), DualTile(*parts[2:])
                multiply(k(*own), self.q_t(*queries), panel_of(s.value), prefetch=next_k)
                multiply(k(*own), self.q_tangent_t(*queries), panel_of(s.tangent), prefetch=next_k_tangent)
                multiply(k_tangent(*own), self.q_t(*queries), panel_of(s.tangent), accumulate=True)
                multiply(v(*own), self.dout_t(*queries), panel_of(dp.value), prefetch=next_v)
                multiply(
                    v_tangent(*own), self.dout_t(*queries), panel_of(dp.tangent), prefetch=next_v_tangent
                )

                scoring = with_mask_tile(spec, tile.scoring, tile.head(0), tile.positions, keys)
                staged = replace(tile, scoring=scoring)
                staged.mask(s.value, keys, step)
                self._score_tangents(staged, number, keys, s, dp)
                p_tangent, ds = s.tangent, dp

                sums = KeySums(spec, run.scoring.keys.rows(keys, run.kv_head), self.split, args.first_key)
                sums.add_product(args.dv_sums, pack.along_lines(p_tangent, tile.count), self.dout(*queries))
                sums.add_product(args.dk_sums, pack.along_lines(ds.tangent, tile.count), self.q(*queries))
                sums.add_product(
                    args.dk_sums, pack.along_lines(ds.value, tile.count), self.q_tangent(*queries)
                )
                dq_t = panel_of(self._dq(tile, number))
                multiply(k_t(*own), pack.across_lines(ds.tangent, tile.count), dq_t, accumulate=True)
                multiply(k_tangent_t(*own), pack.across_lines(ds.value, tile.count), dq_t, accumulate=True)

    def _score_tangents(self, tile: QueryTile, number: Expr, keys: Span, s: DualTile, dp: DualTile) -> None:
        """Turns the tangent of Q K^T into P', and dP and its tangent into dS and dS'."""
        scoring = tile.scoring
        patch = patch_of(self.spec, tile.head(0), tile.positions, keys)
        captured = LearnedSums(scoring, patch, self.task, tile.count)
        with T.serial(s.value.count) as j:
            with s.value.each_slot() as i:
                product, dweight = (Dual(*(each.buffer[j, i] for each in pair)) for pair in (s, dp))
                totals = DualTotals(*(each[number * self.spec.queries + i] for each in self.totals))
                at = tile.score_index(i, keys.start + j)
                results = backpropagate_dual(
                    scoring, at, product, dweight, totals, add_to_element, captured.at(at)
                )
                for target, result in zip((s.tangent, *dp), results, strict=True):
                    T.buffer_store(target.buffer, result, [j, i])
            captured.end_key()
        captured.end_tile()

    def _per_query(self, tensor: Buffer) -> Buffer:
        """Returns the run's entries of a tensor like the LSE, with zeros up to a whole vector."""
        run = self.queries
        values = T.alloc_local((self.spec.max_queries,), "float32")
        with T.serial(whole_vectors(run.count)) as row:
            T.buffer_store(values, T.if_then_else(row < run.count, tensor[run.lse_index(row)], 0.0), [row])
        return values

    def _dq(self, tile: QueryTile, number: Expr) -> Columns:
        return self.dqs.part(tile.count, self.args.q.shape[3], number)
