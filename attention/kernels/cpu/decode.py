"""Split-KV decode on the CPU.

A task has one split of a sequence's keys, and one tile of rows: the queries of all the heads that share a KV
head, or several KV heads. A few queries cannot fill a vector, so vectors run along dims and keys.
"""

from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.decode_tiles import DecodeTask, decode_task, decode_tasks, locate
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.signature import decode_parameters
from attention.kernels.cpu.specs import CpuDecode
from attention.kernels.cpu.steps import KeySteps, gather
from attention.problem import MAX_HEAD_DIM, MAX_VALUE_DIM
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.cpu.panels import PREFETCH_ROWS, Packer, add_weighted_rows, dot_rows
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.scalars import minimum
from fused_softmax.runtime.language.tracing import Buffer, PrimFunc, program

_SKEW = 16  # floats after each row of O, or the rows would compete for the same sets of the cache


def decode(spec: CpuDecode) -> PrimFunc:
    pack = Packer(spec.instructions, spec.queries * MAX_HEAD_DIM)

    @program(decode_parameters(spec))
    def decode(args: Any) -> None:
        with Kernel(args.tasks) as task:
            if task < decode_tasks(args):
                with pack.in_use():
                    own = decode_task(args, spec, *locate(args, task), several_kv_heads=True)
                    _attend(spec, args, own, pack)

    return decode


@T.macro
def _attend(spec: CpuDecode, args: Any, task: DecodeTask, pack: Packer) -> None:
    tile = task.tile
    heads = task.kv_heads
    scratch = Rows(spec.queries, spec.keys, tile.count)
    out = Rows(spec.queries, MAX_VALUE_DIM + _SKEW, tile.count).first(args.v.shape[3])

    q = pack.few_rows(gather(args.q, tile.rows, spec.queries))
    out.zero()
    state = OnlineSoftmax(scratch, tile.scoring.softmax_scale)
    steps = KeySteps(tile.keys, tile.keys.start, spec.keys)
    for step in steps.each():
        keys = steps[step]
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
        add_weighted_rows(scores, v, heads, into=out, instructions=spec.instructions)
    task.store(out, state, tile.finish(state, out), partial(_write, out))


def _write(out: Rows, tensor: Buffer, rows: RowSet) -> None:
    out.store_scaled(lambda slot: T.address_of(tensor[(*rows.index(slot), 0)]), out.row_values(1.0))
