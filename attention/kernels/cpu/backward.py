"""Attention backward on the CPU.

A task is a `Worker`: it has one KV head of a sequence, and every `splits`th run of its queries. It owns their
rows of dQ, and adds to its split's copy of dK and dV. As in the forward, a run is several tiles of queries,
which share each packed tile of keys. In sparse attention a run is one query, and its tiles' rows are heads.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate, recompute
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.key_sums import KeySums, add_to_element, chunk_steps, keys_in_chunk
from attention.kernels.cpu.learned_sums import LearnedSums
from attention.kernels.cpu.mask_tiles import patch_of, with_mask_tile
from attention.kernels.cpu.record_tiles import RecordTile
from attention.kernels.cpu.signature import backward_parameters
from attention.kernels.cpu.specs import CpuBackward
from attention.kernels.cpu.steps import gather, share_of, tile_of
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of, unpack_columns
from fused_softmax.blocks.cpu.tiles import whole_vectors
from fused_softmax.blocks.scalars import all_of, minimum, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, each_lane, program


def backward(spec: CpuBackward) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(backward_parameters(spec))
    def backward(args: Any) -> None:
        with Kernel(Worker.count(args)) as number, pack.in_use():
            worker = Worker.numbered(number, args, spec.variant)
            with worker.each_run(args.tiles_per_task * spec.queries) as run:
                _query_tiles(spec, pack, run, worker.split, number)

    return backward


@dataclass(frozen=True)
class TileTotals:
    """The queries' softmax statistics, from the `first` on. Past the last query, the normaliser is 0."""

    shift: Buffer
    normaliser: Buffer
    delta: Buffer
    dlse: Buffer
    first: Expr = 0

    def __getitem__(self, slot: Expr) -> QueryTotals:
        return QueryTotals(*(each[self.first + slot] for each in (self.shift, self.normaliser, self.delta)))


@T.macro
def _preprocess(args: Any, rows: RowSet, capacity: int) -> TileTotals:
    """Adds rowsum(O * dO) to `args.delta`, which holds -dLSE. The sinks need it too."""
    totals = TileTotals(*[T.alloc_local((capacity,), "float32") for _ in range(4)])
    for i in T.serial(rows.count):
        slot, row, head = rows.index(i)
        both = T.meta_var([T.address_of(tensor[slot, row, head, 0]) for tensor in (args.out, args.dout)])
        totals.dlse[i] = -args.delta[slot, head, row]
        args.delta[slot, head, row] += T.call_extern("float32", "row_dot", *both, args.out.shape[3])
        totals.shift[i] = args.shift[slot, head, row]
        totals.normaliser[i] = args.normaliser[slot, head, row]
        totals.delta[i] = args.delta[slot, head, row]
    for i in T.serial(rows.count, whole_vectors(rows.count)):
        totals.shift[i] = 0.0
        totals.normaliser[i] = 0.0
        totals.delta[i] = 0.0
        totals.dlse[i] = 0.0
    return totals


@T.macro
def _query_tiles(spec: CpuBackward, pack: Packer, run: QueryTile, split: Expr, task: Expr) -> None:
    scoring = T.meta_var(run.scoring)
    args = T.meta_var(scoring.args)
    rows = T.meta_var(run.rows)
    dim = T.meta_var(args.q.shape[3])
    q_rows = gather(args.q, rows, spec.max_queries)
    dout_rows = gather(args.dout, rows, spec.max_queries)
    q, q_t = pack.across_rows(q_rows), pack.as_columns(q_rows, spec.queries)
    dout, dout_t = pack.across_rows(dout_rows), pack.as_columns(dout_rows, spec.queries)
    scratch = [Columns(spec.queries, spec.keys) for _ in range(2)]
    dqs = Columns(spec.queries, spec.panel_words // spec.queries)
    tiles = tiles_in(rows.count, spec.queries)
    for number in T.serial(tiles):
        dqs.part(minimum(rows.count, spec.queries), dim, number).zero()
    all_totals = _preprocess(args, rows, spec.max_queries)

    steps = chunk_steps(run)
    for step in steps.each():
        packed = steps[step]
        ahead = scoring.keys.rows(steps.after(step), run.kv_head)
        packed_rows = scoring.keys.rows(packed, run.kv_head)
        k_rows, v_rows = [gather(tensor, packed_rows, spec.keys) for tensor in (args.k, args.v)]
        k, k_t = pack.along_rows(k_rows), pack.transposed(k_rows)
        v = pack.along_rows(v_rows)
        next_k, next_v = [gather(tensor, ahead, spec.keys) for tensor in (args.k, args.v)]
        for number in T.serial(tiles):
            first = number * spec.queries
            tile = tile_of(run, number, spec.queries)
            count = T.meta_var(tile.count)
            keys = steps.of_tile(packed, tile)
            if keys.start < keys.stop:
                own = T.meta_var((keys.start - packed.start, keys.stop - keys.start))
                weights, grads = [each.part(count, own[1]) for each in scratch]  # S then P, and dP then dS
                multiply(
                    k(*own), q_t(first, count), panel_of(weights), prefetch=share_of(next_k, number, tiles)
                )
                multiply(
                    v(*own), dout_t(first, count), panel_of(grads), prefetch=share_of(next_v, number, tiles)
                )
                totals = replace(all_totals, first=first)
                staged = replace(
                    tile, scoring=with_mask_tile(spec, scoring, tile.head(0), tile.positions, keys)
                )
                if staged.scoring.needs_mask_mod(None, step):
                    weights.apply(partial(_apply_mask_mod, staged, keys))
                if not scoring.mask.keeps_all(tile.positions, keys):
                    weights.scale_and_mask(mask=scoring.mask, origin=(tile.positions.start, keys.start))
                if spec.variant.dtype == "float32" and _has_all_keys(steps.whole(step), tile):
                    _refine_delta(staged, keys, weights, grads, totals)
                _score_gradients(spec, staged, keys, weights, grads, totals, task)

                sums = KeySums(spec, scoring.keys.rows(keys, run.kv_head), split, args.first_key)
                sums.add_product(args.dv_sums, pack.along_lines(weights, count), dout(first, count))
                sums.add_product(args.dk_sums, pack.along_lines(grads, count), q(first, count))
                dq_t = panel_of(dqs.part(count, dim, number))
                multiply(k_t(*own), pack.across_lines(grads, count), dq_t, accumulate=True)

    dq_rows = gather(args.dq, rows, spec.max_queries)
    for number in T.serial(tiles):
        count = minimum(rows.count - number * spec.queries, spec.queries)
        unpack_columns(dqs.part(count, dim, number), into=dq_rows.part(number * spec.queries, count))


@T.macro
def _score_gradients(
    spec: CpuBackward,
    tile: QueryTile,
    keys: Span,
    weights: Columns,
    grads: Columns,
    totals: TileTotals,
    task: Expr,
) -> None:
    """Turns Q K^T into P and dP into dS. `task` owns a copy of the captured tensors' gradients."""
    captured = LearnedSums(tile.scoring, patch_of(spec, tile.head(0), tile.positions, keys), task, tile.count)
    record = RecordTile(spec, tile, keys)
    for j in T.serial(weights.count):
        with each_lane(weights.in_use) as i:  # with many arrays, g++ would give up checking their overlap
            products = T.meta_var((weights.buffer[j, i], grads.buffer[j, i]))
            at = tile.score_index(i, keys.start + j)
            weight, grad = backpropagate(
                record.scoring, at, *products, totals[i], add_to_element, captured.at(at)
            )
            weights.buffer[j, i] = weight
            grads.buffer[j, i] = grad * tile.scoring.args.scale
        captured.end_key()
    captured.end_tile()
    record.add()


def _has_all_keys(step: Span, tile: QueryTile) -> Expr:
    """Whether one step has all the keys that a tile's LSE is over."""
    visible = keys_in_chunk(tile)
    return all_of(tile.scoring.args.has_all_keys != 0, step.start <= visible.start, step.stop >= visible.stop)


@T.macro
def _refine_delta(tile: QueryTile, keys: Span, products: Columns, dp: Columns, totals: TileTotals) -> None:
    """Recomputes delta as rowsum(P * dP). With few keys dP - delta cancels, so both must round alike."""
    sums = products.row_values(0.0)
    for j in T.serial(products.count):
        for i in products.each_slot():
            at = tile.score_index(i, keys.start + j)
            probability, dropout = recompute(tile.scoring, at, products.buffer[j, i], totals[i])
            sums[i] += probability * (dp.buffer[j, i] * dropout)
    for i in products.each_slot():
        totals.delta[totals.first + i] = sums[i] - totals.dlse[totals.first + i]


def _apply_mask_mod(tile: QueryTile, keys: Span, product: Expr, i: Expr, j: Expr) -> Expr:
    return tile.scoring.apply_mask_mod(product, tile.score_index(i, keys.start + j))
