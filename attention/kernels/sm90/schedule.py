"""The order of a persistent kernel's tasks: the longest first, in sections of heads that fit the L2.

`schedule` has a row for each packed sequence, the longest first: its number, and the tiles before it. The
last row, which is the only one for other problems, has the scheduler's counter and the tiles in all.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import tilelang.language as T

from attention.kernels.common.ordering import binary_search, l2_swizzled
from attention.kernels.common.sequences import packed_sequence
from attention.kernels.common.signature import Declarer, integers
from attention.kernels.specs import HopperSchedule, HopperSpec
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.blocks.sm90.scheduler import Task, Tasks, TileScheduler
from fused_softmax.runtime.inline_ptx import global_address
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Expr, PrimFunc, assign, settled, variable, when

_BUCKETS = 32  # of lengths, one for each power of two


def counter(args: Any) -> Expr:
    return global_address(args.schedule, args.schedule.shape[0] - 1, 0)


def schedule_tiles(
    scheduler: TileScheduler,
    spec: HopperSpec,
    args: Any,
    grid: tuple[Expr, ...],
    tasks_of: Callable[[Task], Tasks] = nullcontext,
) -> None:
    """Runs the scheduler over a `grid` of sequences, heads and tiles. Packed sequences count their own."""
    batch, heads, tiles = grid
    table = args.schedule

    def dense(task: Expr) -> Task:
        entry, tile = l2_swizzled(task, batch * heads, tiles, args.l2_swizzle)
        return quotient(entry, heads), remainder(entry, heads), tile

    def packed(task: Expr) -> Task:
        row = binary_search(settled(quotient(task, heads)), lambda row: table[row, 1], batch)
        first = settled(table[row, 1])
        own = settled(table[row + 1, 1] - first)
        return table[row, 0], *l2_swizzled(task - first * heads, heads, own, args.l2_swizzle)

    count, locate = (table[batch, 1], packed) if spec.sorts_sequences else (batch * tiles, dense)
    scheduler.run(
        settled(count * heads), lambda number: tasks_of(tuple(map(settled, locate(number)))), counter(args)
    )


def schedule(spec: HopperSchedule) -> PrimFunc:
    """Writes `schedule` by a bucket sort, a warp to a bucket. A sequence has up to `most` tiles of `size`."""
    declare = Declarer(on_cpu=False)
    boundaries = declare.strided("outer inner", 1, "int32")
    parameters = declare.rows("schedule", 2, "int32", 2) | boundaries | integers("total size most")

    @gpu_program(parameters)
    def schedule(args: Any) -> None:
        with T.Kernel(_BUCKETS, threads=WARP) as bucket:
            _sort(args, bucket)

    return schedule


def _sort(args: Any, bucket: Expr) -> None:
    batch, rows, tiles = args.schedule.shape[0] - 1, variable(0), variable(0)
    limit = settled(quotient(args.total, args.size) + batch)  # only overlapping sequences would exceed it
    for writes in (False, True):  # the first pass counts the sequences in earlier buckets
        with T.serial(tiles_in(batch, WARP)) as chunk:
            number = settled(chunk * WARP + lane())
            safe = settled(minimum(number, batch - 1))
            zeros = T.clz(packed_sequence(args.inner, safe, 2**31 - 1).length | 1)
            counts = settled(
                T.Cast("int32", (number < batch) & (zeros == bucket if writes else zeros < bucket))
            )
            length = packed_sequence(args.outer, safe, args.total).length
            own = settled(counts * minimum(tiles_in(length, args.size), args.most))
            rows_to_here, tiles_to_here = _running_sum(counts), _running_sum(own)
            if writes:
                with when(counts != 0):
                    _write(args, rows + rows_to_here - 1, number, minimum(tiles + tiles_to_here - own, limit))
            assign(rows, rows + T.shfl_sync(rows_to_here, WARP - 1))
            assign(tiles, minimum(tiles + T.shfl_sync(tiles_to_here, WARP - 1), limit))
    with when((bucket == _BUCKETS - 1) & (lane() == 0)):
        _write(args, batch, 0, tiles)


def _write(args: Any, row: Expr, *values: Expr) -> None:
    for column, value in enumerate(values):
        T.buffer_store(args.schedule, value, [row, column])


def _running_sum(value: Expr) -> Expr:
    total = variable(value)
    for distance in (1, 2, 4, 8, 16):
        earlier = settled(T.shfl_up(total, distance))
        assign(total, total + T.Select(lane() >= distance, earlier, 0))
    return total
