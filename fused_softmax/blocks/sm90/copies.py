"""Copies between global memory, swizzled tiles and fragments. A whole warp calls each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import all_of, minimum
from fused_softmax.blocks.sm90.roles import lane
from fused_softmax.blocks.sm90.shared import HALF, SwizzledTile, fence_proxy_async
from fused_softmax.blocks.sm90.wgmma import DEPTH, HalfFragment
from fused_softmax.runtime.inline_ptx import Registers, asm, opaque, tensor_map
from fused_softmax.runtime.tracing import Buffer, Expr, rolled, settled, when

RowAddress = Callable[[Expr], Expr]  # a row of the tile -> its global address
_VECTOR = 8  # elements in 16 bytes
_COMPLETES = "mbarrier::complete_tx::bytes"


@contextmanager
def one_lane() -> Iterator[None]:
    """Always the same one, which matters because a thread waits only for its own bulk copies."""
    elect = "{ .reg .pred leads; elect.sync _|leads, -1; selp.b32 $r, 1, 0, leads; }"
    with when(asm(elect, result="int32") != 0):
        yield


def load_box(
    tile: SwizzledTile, first_row: Expr, rows: Expr, tensor: Buffer, corner: tuple[Expr, ...], mbarrier: Expr
) -> None:
    """By TMA, `rows` along axis 1 from `tensor[corner]` on. What lies beyond the tensor becomes zero."""
    box = tensor_map(tensor, (1, rows, 1, tile.line))
    copy = (
        f"cp.async.bulk.tensor.4d.shared::cluster.global.{_COMPLETES} [$0], [$1, {{$2, $3, $4, $5}}], [$6];"
    )
    with one_lane():
        for column in range(0, tile.width, tile.line):
            asm(copy, tile.address + tile.offset(first_row, column), box, column, *corner[::-1], mbarrier)


def load_bytes(target: Expr, source: Expr, count: int, mbarrier: Expr) -> None:
    with one_lane():
        asm(
            f"cp.async.bulk.shared::cluster.global.{_COMPLETES} [$0], [$1], $2, [$3];",
            target,
            source,
            count,
            mbarrier,
        )


def gather_rows(tile: SwizzledTile, address: RowAddress, rows: Expr, columns: int) -> None:
    """By cp.async, for rows that no box describes. The rest of the tile becomes zero. It ends complete."""
    across = tile.line // _VECTOR
    down, column = WARP // across, lane() % across * _VECTOR
    with rolled(-(-tile.rows // WARP)) as band:
        own = settled(address(settled(minimum(band * WARP + lane(), rows - 1))))  # lanes look up a row each
        with rolled(minimum(tile.rows - band * WARP, WARP) // down) as turn:
            row = settled(band * WARP + turn * down + lane() // across)
            source = settled(T.shfl_sync(own, row) + T.Cast("uint64", column * HALF))
            target = tile.address + tile.swizzled_offset(row, column)
            for first in range(0, tile.width, tile.line):
                size = T.Select(all_of(row < rows, first + column < columns), 16, 0)
                places = f"[$0 + {tile.offset(0, first)}], [$1 + {first * HALF}]"
                asm(f"cp.async.cg.shared.global {places}, 16, $2;", target, source, size)
    asm("cp.async.wait_all;")
    fence_proxy_async()
    T.evaluate(T.sync_warp())


def store_tile(fragment: HalfFragment, tile: SwizzledTile) -> None:
    """By stmatrix, 16 columns at a time. The fragment's columns must not start inside a group of panels."""
    top, left = fragment.source.origin
    row = top + fragment.source.lane // WARP * 16 + lane() % 16
    corner = opaque(tile.swizzled_offset(row, left + lane() // 16 * _VECTOR))
    for first in range(0, fragment.source.layout.cols, DEPTH):
        address = (
            tile.address + (corner ^ first % tile.line * HALF) + tile.offset(0, first - first % tile.line)
        )
        matrices = Registers(fragment.buffer, 4, first // 4)
        asm("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1};", address, matrices)


def store_rows(fragment: HalfFragment, address: RowAddress, rows: Expr, columns: int) -> None:
    """To global memory, 16 bytes for a lane. Shuffles gather them, so no shared memory is held up."""
    source, words = fragment.source, T.alloc_local((4,), "uint32")
    column = opaque(source.origin[1] + lane() % 4 * _VECTOR)
    store = "{ .reg .pred exists; setp.ne.s32 exists, $2, 0; @exists st.global.v4.b32 [$0], {$1}; }"
    with source.each_slot() as slot:
        row = opaque(source.row(slot))
        start = settled(address(row) + T.Cast("uint64", column * HALF))
        with T.unroll(source.layout.cols // (4 * _VECTOR)) as turn:
            with T.unroll(4) as word:
                T.buffer_store(words, fragment.buffer[(4 * turn + word) * 2 + slot], [word])
            _transpose_in_quad(words)
            exists = all_of(row < rows, column + turn * 4 * _VECTOR < columns)
            asm(store, start + T.Cast("uint64", turn * 4 * _VECTOR * HALF), Registers(words, 4), exists)


def _transpose_in_quad(words: Buffer) -> None:
    """Word `i` of lane `j` becomes word `j` of lane `i`, among four lanes."""
    for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        is_upper = lane() & distance != 0
        for low, high in pairs:
            other = settled(T.shfl_xor(T.Select(is_upper, words[low], words[high]), distance))
            T.buffer_store(words, T.Select(is_upper, other, words[low]), [low])
            T.buffer_store(words, T.Select(is_upper, words[high], other), [high])
