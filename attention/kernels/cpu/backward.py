"""Attention backward on the CPU.

A task is a `Worker`: it has one KV head of a sequence, and every `splits`th run of its queries. It owns their
rows of dQ, and adds to its split's copy of dK and dV. As in the forward, a run is several tiles of queries,
which share each packed tile of keys.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate, recompute
from attention.kernels.common.learning import LaneGradients
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.signature import backward_parameters
from attention.kernels.cpu.specs import CpuBackward
from attention.kernels.cpu.steps import KeySteps, gather, share_of
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, Panel, multiply, panel_of, unpack_columns
from fused_softmax.blocks.cpu.tiles import whole_vectors
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, program, settled


def backward(spec: CpuBackward) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(backward_parameters(spec))
    def backward(args: Any) -> None:
        size = T.meta_var(args.tiles_per_task * spec.queries)
        with Kernel(Worker.count(args)) as task, pack.in_use():
            worker = Worker.numbered(task, args, spec.variant)
            for unit in T.serial(worker.units):
                scoring, kv_head = worker.unit(unit)
                for member in T.serial(worker.group):
                    for iteration in T.serial(worker.tile_count(scoring.queries.length, size)):
                        queries = worker.tile(iteration, scoring.queries.length, size)
                        heads = T.meta_var((kv_head * worker.group + member, kv_head))
                        _query_tiles(spec, pack, scoring, queries, heads, worker.split, task)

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
def _query_tiles(
    spec: CpuBackward,
    pack: Packer,
    scoring: Scoring,
    all_queries: Span,
    heads: tuple[Expr, Expr],
    split: Expr,
    task: Expr,
) -> None:
    args = T.meta_var(scoring.args)
    head, kv_head = T.meta_var(heads)
    rows = T.meta_var(scoring.queries.rows(all_queries, head))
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
    captured = LaneGradients(args, spec.variant, spec.queries)

    block_list = BlockList.of(
        args, scoring.batch, head, quotient(all_queries.start, args.tiles_per_task * spec.queries)
    )
    anchor = settled(maximum(scoring.seen_keys().start, args.first_key))
    steps = KeySteps(_visible(scoring, all_queries), anchor, args.keys_per_step, block_list)
    for step in steps.each():
        packed = steps[step]
        ahead = scoring.keys.rows(steps.after(step), kv_head)
        k_rows, v_rows = [gather(x, scoring.keys.rows(packed, kv_head), spec.keys) for x in (args.k, args.v)]
        k, k_t = pack.along_rows(k_rows), pack.transposed(k_rows)
        v = pack.along_rows(v_rows)
        next_k, next_v = [gather(tensor, ahead, spec.keys) for tensor in (args.k, args.v)]
        for number in T.serial(tiles):
            first = number * spec.queries
            count = settled(minimum(rows.count - first, spec.queries))
            queries = Span(all_queries.start + first, all_queries.start + first + count)
            visible = _visible(scoring, queries)
            keys = steps.within(packed, visible)
            if keys.start < keys.stop:
                own = T.meta_var((keys.start - packed.start, keys.stop - keys.start))
                weights, grads = [tile.part(count, own[1]) for tile in scratch]  # S then P, and dP then dS
                multiply(
                    k(*own), q_t(first, count), panel_of(weights), prefetch=share_of(next_k, number, tiles)
                )
                multiply(
                    v(*own), dout_t(first, count), panel_of(grads), prefetch=share_of(next_v, number, tiles)
                )
                origin = ScoreIndex(head, queries.start, keys.start)
                totals = replace(all_totals, first=first)
                if scoring.needs_mask_mod(block_list, step):
                    weights.apply(partial(_apply_mask_mod, scoring, origin))
                if not scoring.mask.keeps_all(queries, keys):
                    weights.scale_and_mask(mask=scoring.mask, origin=(queries.start, keys.start))
                staged = with_mask_tile(spec, scoring, head, queries, keys)
                is_only_step = all_of(
                    args.has_all_keys != 0, keys.start <= visible.start, keys.stop == visible.stop
                )
                if spec.variant.dtype == "float32" and is_only_step:
                    _refine_delta(staged, origin, weights, grads, totals)
                _score_gradients(staged, origin, weights, grads, totals, captured, (task, count))

                key_rows = scoring.keys.rows(keys, kv_head)
                dv, dk = [_sums(x, split, key_rows, args.first_key) for x in (args.dv_sums, args.dk_sums)]
                multiply(pack.along_lines(weights, count), dout(first, count), dv, accumulate=True)
                multiply(pack.along_lines(grads, count), q(first, count), dk, accumulate=True)
                dq_t = panel_of(dqs.part(count, dim, number))
                multiply(k_t(*own), pack.across_lines(grads, count), dq_t, accumulate=True)

    dq_rows = gather(args.dq, rows, spec.max_queries)
    for number in T.serial(tiles):
        count = minimum(rows.count - number * spec.queries, spec.queries)
        unpack_columns(dqs.part(count, dim, number), into=dq_rows.part(number * spec.queries, count))


def _visible(scoring: Scoring, queries: Span) -> Span:
    """Returns the keys of this launch's chunk that the queries see."""
    args = scoring.args
    seen = scoring.keys_seen_by(queries)
    return Span(settled(maximum(seen.start, args.first_key)), settled(minimum(seen.stop, args.stop_key)))


@T.macro
def _score_gradients(
    scoring: Scoring,
    origin: ScoreIndex,
    weights: Columns,
    grads: Columns,
    totals: TileTotals,
    captured: LaneGradients,
    owner: tuple[Expr, Expr],
) -> None:
    """Turns Q K^T into P and dP into dS. `owner` is the task and its queries, for the captured gradients."""
    for j in T.serial(weights.count):
        for i in weights.each_slot():
            products = T.meta_var((weights.buffer[j, i], grads.buffer[j, i]))
            weight, grad = backpropagate(
                scoring, origin.moved(i, j), *products, totals[i], _add, captured.at(i)
            )
            weights.buffer[j, i] = weight
            grads.buffer[j, i] = grad * scoring.args.scale
        captured.flush(*owner)


@T.macro
def _refine_delta(
    scoring: Scoring, origin: ScoreIndex, products: Columns, dp: Columns, totals: TileTotals
) -> None:
    """Recomputes delta as rowsum(P * dP). With few keys dP - delta cancels, so both must round alike."""
    sums = products.row_values(0.0)
    for j in T.serial(products.count):
        for i in products.each_slot():
            probability, dropout = recompute(scoring, origin.moved(i, j), products.buffer[j, i], totals[i])
            sums[i] += probability * (dp.buffer[j, i] * dropout)
    for i in products.each_slot():
        totals.delta[totals.first + i] = sums[i] - totals.dlse[totals.first + i]


def _apply_mask_mod(scoring: Scoring, origin: ScoreIndex, product: Expr, i: Expr, j: Expr) -> Expr:
    return scoring.apply_mask_mod(product, origin.moved(i, j))


def _sums(tensor: Buffer, split: Expr, rows: RowSet, first_key: Expr) -> Panel:
    slot, row, head = rows.index(0)
    first = T.address_of(tensor[split, slot, row - first_key, head, 0])
    return Panel(first, tensor.strides[2], rows.count, tensor.shape[4])


def _add(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.buffer_store(tensor, tensor[index] + value, list(index))
