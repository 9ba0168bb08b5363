"""Split-KV decode on the CPU. A few queries cannot fill a vector, so vectors run along dims and keys."""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.decode_tiles import DecodeTask, decode_task, decode_tasks, locate
from attention.kernels.common.sequences import RowSet
from attention.kernels.common.signature import decode_parameters
from attention.kernels.cpu.steps import gather, keys_of_step, steps_over
from attention.kernels.specs import CpuDecode
from attention.problem import MAX_HEAD_DIM, MAX_VALUE_DIM
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.cpu.panels import PREFETCH_ROWS, Packer, add_weighted_rows, dot_rows
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.tracing import Buffer, PrimFunc, program

_SKEW = 16  # floats after each row of O, or the rows would compete for the same sets of the cache


def decode(spec: CpuDecode) -> PrimFunc:
    @program(decode_parameters(spec))
    def decode(args: Any) -> None:
        with Kernel(args.tasks) as task:
            if task < decode_tasks(args):
                _attend(spec, args, decode_task(args, spec, *locate(args, task)))

    return decode


@T.macro
def _attend(spec: CpuDecode, args: Any, task: DecodeTask) -> None:
    tile, heads = T.meta_var((task.tile, task.kv_heads))
    scratch = Rows(spec.queries, spec.keys, tile.count)
    out = Rows(spec.queries, MAX_VALUE_DIM + _SKEW, tile.count).first(args.v.shape[3])

    q = Packer(spec.paired, MAX_HEAD_DIM).along_rows(gather(args.q, tile.rows, spec.queries))
    out.zero()
    state = OnlineSoftmax(scratch, tile.scoring.softmax_scale)
    for step in steps_over(tile.keys, spec.keys):
        keys = keys_of_step(tile.keys, step, spec.keys)
        scores = scratch.first(keys.stop - keys.start)
        rows = tile.key_rows(Span(keys.start, minimum(keys.stop + PREFETCH_ROWS, tile.keys.stop)))
        k, v = [
            gather(tensor, rows, spec.keys + PREFETCH_ROWS, spec.variant.float8)
            for tensor in (args.k, args.v)
        ]
        dot_rows(q, k, heads, into=scores)
        tile.score(scores, keys, step)
        state.update(scores)
        state.rescale(out)
        add_weighted_rows(scores, v, heads, into=out, paired=spec.paired)
    task.store(out, state, tile.finish(state, out), partial(_write, out))


def _write(out: Rows, tensor: Buffer, rows: RowSet) -> None:
    out.store_scaled(lambda slot: T.address_of(tensor[(*rows.index(slot), 0)]), out.row_values(1.0))
