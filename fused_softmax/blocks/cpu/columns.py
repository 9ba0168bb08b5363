"""The CPU tile for many rows. It is transposed, a row to each SIMD lane, so no reduction crosses lanes."""

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import CpuTile, call, start_of
from fused_softmax.blocks.scores import LOG2_E, Elementwise
from fused_softmax.runtime.tracing import Buffer, Expr


class Columns(CpuTile):
    """A tile stored as [column, row]. `slots`, its rows, must be a multiple of 64: four AVX-512 vectors."""

    def __init__(self, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity)
        self.buffer = T.alloc_local((capacity, slots), "float32")

    def row_max(self) -> Buffer:
        maxima = self.row_values()
        call(f"column_max<{self.slots}>", start_of(maxima), start_of(self.buffer), self.count)
        return maxima

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        sums = self.row_values()
        tile = (start_of(self.buffer), self.count)
        call(f"column_exp2<{self.slots}>", start_of(sums), *tile, start_of(shift), scale * LOG2_E)
        return sums

    def scale_rows(self, factors: Buffer) -> None:
        self.apply(lambda value, slot, _: value * factors[slot])

    @T.inline
    def apply(self, function: Elementwise) -> None:
        for column in T.serial(self.count):
            for slot in self.each_slot():
                self.buffer[column, slot] = function(self.buffer[column, slot], slot, column)
