"""Attention backward on the CPU. Each tile of queries is transposed once, and loops over the key tiles."""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.gradients import QueryTotals, Worker, backpropagate, recompute
from attention.kernels.common.learning import LaneGradients
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.common.sequences import RowSet
from attention.kernels.common.signature import backward_parameters
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.steps import gather, keys_of_step, next_keys, steps_over
from attention.kernels.specs import CpuBackward
from attention.problem import MAX_HEAD_DIM
from fused_softmax.blocks import Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, Panel, multiply, panel_of, unpack_columns
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program, settled


def backward(spec: CpuBackward) -> PrimFunc:
    @program(backward_parameters(spec))
    def backward(args: Any) -> None:
        with Kernel(Worker.count(args)) as task:
            worker = Worker.numbered(task, args, spec.variant)
            for unit in T.serial(worker.units):
                scoring, kv_head = worker.unit(unit)
                for member in T.serial(worker.group):
                    for iteration in T.serial(worker.tile_count(scoring.queries.length, spec.queries)):
                        queries = worker.tile(iteration, scoring.queries.length, spec.queries)
                        heads = T.meta_var((kv_head * worker.group + member, kv_head))
                        _query_tile(spec, scoring, queries, heads, worker.split, task)

    return backward


class TileTotals:
    """The softmax statistics of a tile's queries. Slots past the last query have a normaliser of 0."""

    def __init__(self, tile: Columns) -> None:
        self.shift, self.normaliser, self.delta, self.dlse = (tile.row_values(0.0) for _ in range(4))

    def __getitem__(self, slot: Expr) -> QueryTotals:
        return QueryTotals(self.shift[slot], self.normaliser[slot], self.delta[slot])

    @T.inline
    def load(self, args: Any, rows: RowSet) -> None:
        """The preprocess: adds rowsum(O * dO) to `args.delta`, which holds -dLSE. The sinks need it too."""
        for i in T.serial(rows.count):
            slot, row, head = rows.index(i)
            both = T.meta_var([T.address_of(tensor[slot, row, head, 0]) for tensor in (args.out, args.dout)])
            self.dlse[i] = -args.delta[slot, head, row]
            args.delta[slot, head, row] += T.call_extern("float32", "row_dot", *both, args.out.shape[3])
            self.shift[i] = args.shift[slot, head, row]
            self.normaliser[i] = args.normaliser[slot, head, row]
            self.delta[i] = args.delta[slot, head, row]


@T.macro
def _query_tile(
    spec: CpuBackward, scoring: Scoring, queries: Span, heads: tuple[Expr, Expr], split: Expr, task: Expr
) -> None:
    args, pack, (head, kv_head) = scoring.args, Packer(spec.paired, MAX_HEAD_DIM), heads
    rows = scoring.queries.rows(queries, head)
    q_rows, dout_rows = gather(args.q, rows, spec.queries), gather(args.dout, rows, spec.queries)
    q, q_t = pack.across_rows(q_rows), pack.as_columns(q_rows)
    dout, dout_t = pack.across_rows(dout_rows), pack.as_columns(dout_rows)
    tiles = [Columns(spec.queries, spec.keys) for _ in range(2)]
    dq = Columns(spec.queries, MAX_HEAD_DIM).first(args.q.shape[3])
    dq.zero()
    totals = TileTotals(dq)
    totals.load(args, rows)
    captured = LaneGradients(args, spec.variant, spec.queries)

    seen = scoring.keys_seen_by(queries)
    visible = Span(settled(maximum(seen.start, args.first_key)), settled(minimum(seen.stop, args.stop_key)))
    block_list = BlockList.of(args, scoring.batch, head, quotient(queries.start, spec.queries))
    for step in steps_over(visible, spec.keys, block_list):
        keys = keys_of_step(visible, step, spec.keys, block_list)
        weights, grads = [tile.first(keys.stop - keys.start) for tile in tiles]  # S then P, and dP then dS
        key_rows = scoring.keys.rows(keys, kv_head)
        k, v = [gather(tensor, key_rows, spec.keys) for tensor in (args.k, args.v)]
        multiply(pack.along_rows(k), q_t, into=panel_of(weights), prefetch=v)
        multiply(pack.along_rows(v), dout_t, into=panel_of(grads))
        origin = ScoreIndex(head, queries.start, keys.start)
        if scoring.needs_mask_mod(block_list, step):
            weights.apply(partial(_apply_mask_mod, scoring, origin))
        if not scoring.mask.keeps_all(queries, keys):
            weights.scale_and_mask(mask=scoring.mask, origin=(queries.start, keys.start))
        staged = with_mask_tile(spec, scoring, head, queries, keys)
        is_only_step = all_of(args.has_all_keys != 0, weights.count == visible.stop - visible.start)
        if spec.variant.dtype == "float32" and is_only_step:
            _refine_delta(staged, origin, weights, grads, totals)
        for j in T.serial(weights.count):
            for i in weights.each_slot():
                weight, grad = backpropagate(
                    staged,
                    origin.moved(i, j),
                    weights.buffer[j, i],
                    grads.buffer[j, i],
                    totals[i],
                    _add,
                    captured.at(i),
                )
                weights.buffer[j, i] = weight
                grads.buffer[j, i] = grad * args.scale
            captured.flush(task, rows.count)

        multiply(
            pack.along_lines(weights, rows.count),
            dout,
            _sums(args.dv_sums, split, key_rows, args.first_key),
            accumulate=True,
        )
        multiply(
            pack.along_lines(grads, rows.count),
            q,
            _sums(args.dk_sums, split, key_rows, args.first_key),
            accumulate=True,
        )
        next_k = gather(
            args.k, scoring.keys.rows(next_keys(visible, step, spec.keys, block_list), kv_head), spec.keys
        )
        multiply(
            pack.across_rows(k).t,
            pack.across_lines(grads, rows.count),
            panel_of(dq),
            accumulate=True,
            prefetch=next_k,
        )
    unpack_columns(dq, into=gather(args.dq, rows, spec.queries))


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
        totals.delta[i] = sums[i] - totals.dlse[i]


def _apply_mask_mod(scoring: Scoring, origin: ScoreIndex, product: Expr, i: Expr, j: Expr) -> Expr:
    return scoring.apply_mask_mod(product, origin.moved(i, j))


def _sums(tensor: Buffer, split: Expr, rows: RowSet, first_key: Expr) -> Panel:
    slot, row, head = rows.index(0)
    first = T.address_of(tensor[split, slot, row - first_key, head, 0])
    return Panel(first, tensor.strides[2], rows.count, tensor.shape[4])


def _add(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.buffer_store(tensor, tensor[index] + value, list(index))
