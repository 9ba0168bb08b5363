"""A tensor-core fragment in 16 bits, two elements to a register, and its stores."""

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import lane
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.shared_tile import SharedTile, require_global
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.inline_ptx import Registers, asm, opaque
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
GROUP = 8  # adjacent columns. Each of the four lanes that share a row, a quad, holds two of them
STORED_COLUMNS = 4 * GROUP  # the columns that a quad stores to global memory in one instruction


class PackedFragment:
    """The values of `source` as `dtype`: the left operand of a product, or a result on its way to memory."""

    def __init__(self, source: Fragment, dtype: str) -> None:
        if not (isinstance(source, Fragment) and source.layout.is_tensor_core):
            raise TypeError("source must be an Accumulator")
        if dtype not in PTX_TYPES:
            raise ValueError(f"dtype must be float16 or bfloat16, not {dtype}")
        self.source = source
        self.dtype = dtype
        self.shape = source.shape
        self.count = source.layout.registers // 2
        self.buffer = T.alloc_local((self.count,), "uint32")
        self.update()

    def update(self) -> None:
        """Rounds the source's current values again, in place of the earlier ones."""
        with T.unroll(self.count) as word:
            T.buffer_store(
                self.buffer, self._packed(self.source[2 * word], self.source[2 * word + 1]), [word]
            )

    def word(self, slot: Expr, group: Expr) -> Expr:
        """The index in `buffer` of this lane's two elements of a row, in that group of columns."""
        return self.source.layout.register(slot, 2 * group) // 2

    def store(self, target: Tile) -> None:
        """Stores to global memory, within the tile's edges, or to a whole tile in shared memory."""
        if isinstance(target, SharedTile):
            self._store_shared(target)
        else:
            self._store_global(target)

    def _packed(self, low: Expr, high: Expr) -> Expr:
        if self.source.dtype == self.dtype:
            low, high = (T.Cast("uint32", T.reinterpret(half, "uint16")) for half in (low, high))
            return (high << 16) | low
        convert = f"cvt.rn.{PTX_TYPES[self.dtype]}x2.f32 $r, $0, $1;"
        return asm(convert, T.cast(high, "float32"), T.cast(low, "float32"), result="uint32", pure=True)

    def _store_shared(self, tile: SharedTile) -> None:
        layout = self.source.layout
        cursor = tile.cursor(*self.source.position(0), layout.cols)
        with self.source.each_slot() as slot, T.unroll(layout.cols // GROUP) as group:
            address = cursor.address(slot * layout.row_jump, group * GROUP)
            asm("st.shared.b32 [$0], $1;", address, self.buffer[self.word(slot, group)])

    def _store_global(self, tile: Tile) -> None:
        """Stores 16 bytes from each lane. Shuffles gather them, so no shared memory is held up."""
        require_global(tile, "target", self.dtype)
        source = self.source
        words = T.alloc_local((4,), "uint32")
        if source.layout.cols % STORED_COLUMNS:
            raise ValueError(
                f"a warpgroup has {source.layout.cols} columns, and this store needs a multiple of "
                f"{STORED_COLUMNS}: use the Accumulator's own store"
            )
        rows, cols = tile.extent
        column = opaque(source.origin[1] + lane() % 4 * GROUP)
        store = "{ .reg .pred exists; setp.ne.s32 exists, $2, 0; @exists st.global.v4.b32 [$0], {$1}; }"
        with source.each_slot() as slot:
            row = opaque(source.row(slot))
            start = settled(tile.row_address(row) + T.Cast("uint64", 2 * column))
            with T.unroll(source.layout.cols // STORED_COLUMNS) as step:
                with T.unroll(4) as i:
                    T.buffer_store(words, self.buffer[self.word(slot, 4 * step + i)], [i])
                _transpose_in_quad(words)
                exists = all_of(row < rows, column + step * STORED_COLUMNS < cols)
                asm(store, start + T.Cast("uint64", 2 * step * STORED_COLUMNS), Registers(words, 4), exists)


def _transpose_in_quad(words: Buffer) -> None:
    """Word `i` of lane `j` becomes word `j` of lane `i`, among four lanes."""
    for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        is_upper = (lane() & distance) != 0
        for low, high in pairs:
            other = settled(T.shfl_xor(T.Select(is_upper, words[low], words[high]), distance))
            T.buffer_store(words, T.Select(is_upper, other, words[low]), [low])
            T.buffer_store(words, T.Select(is_upper, words[high], other), [high])
