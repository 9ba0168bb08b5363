"""A producer warp's copies from global to shared memory. The whole warp calls each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.scalars import clamp, minimum
from fused_softmax.blocks.sm90.shared import fence_proxy_async
from fused_softmax.blocks.sm90.swizzle import HALF, SwizzledTile
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.inline_ptx import asm, opaque, tensor_map
from fused_softmax.runtime.language.tracing import Expr, rolled, settled, when

VECTOR = 8  # elements in 16 bytes
_COMPLETES = "mbarrier::complete_tx::bytes"


@contextmanager
def one_lane() -> Iterator[None]:
    """Elects a lane, and always the same one, since a thread can wait only for its own bulk copies."""
    elect = "{ .reg .pred leads; elect.sync _|leads, -1; selp.b32 $r, 1, 0, leads; }"
    with when(asm(elect, result="int32") != 0):
        yield


def load_box(tile: SwizzledTile, first_row: Expr, rows: Expr, source: Tile, mbarrier: Expr) -> None:
    """Loads `rows` of `source` by TMA, to `first_row` on. What lies beyond the tensor becomes zero."""
    rank = len(source.buffer.shape)
    sides = [1] * (rank - 1) + [tile.line]
    sides[source.axes[0]] = rows
    box = tensor_map(source.buffer, tuple(sides))
    place = ", ".join(f"${2 + axis}" for axis in range(rank))
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.{_COMPLETES}"
    with one_lane():
        for column in range(0, tile.cols, tile.line):
            target = tile.address + tile.offset(first_row, column)
            corner = [T.cast(index, "int32") for index in reversed(source.index(0, column))]
            asm(f"{opcode} [$0], [$1, {{{place}}}], [${2 + rank}];", target, box, *corner, mbarrier)


def load_bytes(target: Expr, source: Expr, count: int, mbarrier: Expr) -> None:
    """Starts a bulk copy of `count` bytes from a global address, which reports to `mbarrier`."""
    copy = f"cp.async.bulk.shared::cluster.global.{_COMPLETES} [$0], [$1], $2, [$3];"
    with one_lane():
        asm(copy, target, source, count, mbarrier)


def gather_rows(
    tile: SwizzledTile, source: Tile, look_ups: int = 1, acquire: Callable[[], None] = lambda: None
) -> None:
    """Loads by cp.async rows that no TMA box describes, and waits. The rest of the tile becomes zero.

    The lanes look up a row's address each, which may take a load or two. So they do that `look_ups` times at
    once, and before `acquire` waits for the tile to be free.
    """
    last_row = settled(source.extent[0] - 1)
    across = tile.line // VECTOR
    down = WARP // across
    column = lane() % across * VECTOR
    with rolled(-(-tile.rows // (look_ups * WARP))) as batch:
        tops = [(batch * look_ups + number) * WARP for number in range(look_ups)]
        found = [settled(source.row_address(settled(clamp(top + lane(), 0, last_row)))) for top in tops]
        acquire()
        for top, own in zip(tops, found, strict=True):
            with rolled(minimum(tile.rows - top, WARP) // down) as step:
                # Otherwise each address gets a counter of its own, for which a producer has no registers.
                row = opaque(top + step * down + lane() // across)
                address = settled(T.shfl_sync(own, row) + T.Cast("uint64", column * HALF))
                target = tile.address + tile.swizzled_offset(row, column)
                for first in range(0, tile.cols, tile.line):
                    size = T.Select(source.contains(row, first + column), 16, 0)
                    places = f"[$0 + {tile.offset(0, first)}], [$1 + {first * HALF}]"
                    asm(f"cp.async.cg.shared.global {places}, 16, $2;", target, address, size)
    asm("cp.async.wait_all;")
    fence_proxy_async()
    T.evaluate(T.sync_warp())
