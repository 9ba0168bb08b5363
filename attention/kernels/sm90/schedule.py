"""The order of a persistent kernel's tasks: the longest first, in sections of heads that fit the L2.

A packed batch has a `schedule` of `Scheduled` rows. For other problems it has only the row with the counter.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from attention.kernels.common.ordering import binary_search, l2_swizzled, scheduled
from attention.kernels.sm90.specs import HopperSpec
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.sm90.scheduler import Task, Tasks, TileScheduler
from fused_softmax.runtime.language.inline_ptx import global_address
from fused_softmax.runtime.language.tracing import Expr, settled


def counter(args: Any) -> Expr:
    """Returns the address of the tile scheduler's counter."""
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

    def before(row: Expr) -> Expr:
        return scheduled(args, row).tasks_before

    def dense(task: Expr) -> Task:
        entry, tile = l2_swizzled(task, batch * heads, tiles, args.l2_swizzle)
        return quotient(entry, heads), remainder(entry, heads), tile

    def packed(task: Expr) -> Task:
        row = binary_search(settled(quotient(task, heads)), before, batch)
        first = settled(before(row))
        own = settled(before(row + 1) - first)
        return scheduled(args, row).sequence, *l2_swizzled(task - first * heads, heads, own, args.l2_swizzle)

    locate = packed if spec.sorts_sequences else dense
    per_head = before(batch) if spec.sorts_sequences else batch * tiles
    scheduler.hand_out(
        settled(per_head * heads), lambda number: tasks_of(tuple(map(settled, locate(number)))), counter(args)
    )
