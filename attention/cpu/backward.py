"""Attention backward on the CPU. A tile of queries stays, transposed once, while the keys pass."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.cpu.steps import gather, keys_of_step, steps_over
from attention.operands.gradients import QueryTotals, Worker, backpropagate
from attention.operands.scoring import Place, Scoring
from attention.operands.sequences import RowSet
from attention.operands.signature import backward_parameters
from attention.problem import MAX_HEAD_DIM
from attention.specs import CpuBackward
from fused_softmax.blocks import Span
from fused_softmax.cpu.columns import Columns
from fused_softmax.cpu.panels import Packer, Panel, multiply, panel_of, unpack_columns
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program


def backward(spec: CpuBackward) -> PrimFunc:
    @program(backward_parameters(spec))
    def backward(args: Any) -> None:
        with Kernel(Worker.count(args)) as task:
            worker = Worker.numbered(task, args, spec.variant)
            for unit in T.serial(worker.units):
                scoring, kv_head = worker.unit(unit)
                for member in T.serial(worker.group):
                    for turn in T.serial(worker.turns(scoring.queries.length, spec.queries)):
                        queries = worker.tile(turn, scoring.queries.length, spec.queries)
                        _query_tile(
                            spec, scoring, queries, (kv_head * worker.group + member, kv_head), worker.split
                        )

    return backward


@T.macro
def _query_tile(
    spec: CpuBackward, scoring: Scoring, queries: Span, heads: tuple[Expr, Expr], split: Expr
) -> None:
    args, pack, (head, kv_head) = scoring.args, Packer(spec.paired, MAX_HEAD_DIM), heads
    rows = scoring.queries.rows(queries, head)
    q_rows, dout_rows = gather(args.q, rows, spec.queries), gather(args.dout, rows, spec.queries)
    q, q_t = pack.across_rows(q_rows), pack.as_columns(q_rows)
    dout, dout_t = pack.across_rows(dout_rows), pack.as_columns(dout_rows)
    tiles = [Columns(spec.queries, spec.keys) for _ in range(2)]
    dq = Columns(spec.queries, MAX_HEAD_DIM).first(args.q.shape[3])
    dq.zero()
    shift, normaliser, delta = _load_totals(args, rows, dq)

    visible = scoring.keys_seen_by(queries)
    for step in steps_over(visible, spec.keys):
        keys = keys_of_step(visible, step, spec.keys)
        weights, grads = [tile.first(keys.stop - keys.start) for tile in tiles]
        key_rows = scoring.keys.rows(keys, kv_head)
        k_rows = gather(args.k, key_rows, spec.keys)
        multiply(pack.along_rows(k_rows), q_t, into=panel_of(weights))
        multiply(pack.along_rows(gather(args.v, key_rows, spec.keys)), dout_t, into=panel_of(grads))
        if not scoring.mask.keeps_all(queries, keys):
            weights.scale_and_mask(mask=scoring.mask, origin=(queries.start, keys.start))
        for j in T.serial(weights.count):
            for i in weights.each_slot():
                at, totals = (
                    Place(head, queries.start + i, keys.start + j),
                    QueryTotals(shift[i], normaliser[i], delta[i]),
                )
                weight, grad = backpropagate(
                    scoring, at, weights.buffer[j, i], grads.buffer[j, i], totals, _add
                )
                weights.buffer[j, i] = weight
                grads.buffer[j, i] = grad * args.scale

        multiply(
            pack.along_lines(weights, rows.count), dout, _sums(args.dv_sums, split, key_rows), accumulate=True
        )
        multiply(
            pack.along_lines(grads, rows.count), q, _sums(args.dk_sums, split, key_rows), accumulate=True
        )
        multiply(pack.across_rows(k_rows).t, pack.across_lines(grads), panel_of(dq), accumulate=True)
    unpack_columns(dq, into=gather(args.dq, rows, spec.queries))


@T.macro
def _load_totals(args: Any, rows: RowSet, tile: Columns) -> tuple[Buffer, Buffer, Buffer]:
    """Slots past the last query get a normaliser of 0. It also completes `delta`, for the sinks' gradient."""
    shift, normaliser, delta = [tile.row_values(0.0) for _ in range(3)]
    for i in T.serial(rows.count):
        slot, row, head = rows.index(i)
        both = T.meta_var([T.address_of(tensor[slot, row, head, 0]) for tensor in (args.out, args.dout)])
        args.delta[slot, head, row] += T.call_extern("float32", "row_dot", *both, args.out.shape[3])
        shift[i] = args.shift[slot, head, row]
        normaliser[i] = args.normaliser[slot, head, row]
        delta[i] = args.delta[slot, head, row]
    return shift, normaliser, delta


def _sums(tensor: Buffer, split: Expr, rows: RowSet) -> Panel:
    first = T.address_of(tensor[(split, *rows.index(0), 0)])
    return Panel(first, tensor.strides[2], rows.count, tensor.shape[4])


def _add(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.buffer_store(tensor, tensor[index] + value, list(index))
