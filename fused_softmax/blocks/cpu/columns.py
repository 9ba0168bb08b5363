"""The CPU tile for many rows. It is transposed, a row to each SIMD lane, so no reduction crosses lanes."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import CpuTile, call, start_of, whole_vectors
from fused_softmax.blocks.scores import LOG2_E, Elementwise
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


class Columns(CpuTile):
    """A tile stored as [column, row]. `slots`, its rows, must be a multiple of 64: four AVX-512 vectors."""

    def __init__(self, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity)
        self.buffer = T.alloc_local((capacity, slots), "float32")
        self.line = 0  # the buffer's line that holds column 0
        self.in_use = slots  # rows

    def part(self, rows: Expr, count: Expr, number: Expr = 0) -> "Columns":
        """A view of that many rows and columns: the `number`th, if the buffer holds several."""
        view = self.first(count)
        view.line = number * whole_vectors(count)
        # Whole vectors, because lanes that nothing has set could hold denormals, which are slow.
        view.in_use = settled(T.call_pure_extern("int32", "whole_vectors", rows))
        return view

    @property
    def address(self) -> Expr:
        return T.address_of(self.buffer[self.line, 0])

    def each_slot(self) -> Any:
        return T.serial(self.in_use)

    def row_max(self) -> Buffer:
        maxima = self.row_values()
        call(f"column_max<{self.slots}>", start_of(maxima), *self._extent)
        return maxima

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        sums = self.row_values()
        call(f"column_exp2<{self.slots}>", start_of(sums), *self._extent, start_of(shift), scale * LOG2_E)
        return sums

    def scale_rows(self, factors: Buffer) -> None:
        call(f"column_scale<{self.slots}>", *self._extent, start_of(factors))

    @T.inline
    def apply(self, function: Elementwise) -> None:
        for column in T.serial(self.count):
            for slot in self.each_slot():
                at = T.meta_var((self.line + column, slot))
                self.buffer[at] = function(self.buffer[at], slot, column)

    def apply_with(self, other: "Columns", function: Callable[..., Expr], *values: Buffer) -> None:
        """Replaces each element by `function(own, theirs, row, column, *its row's entries of values)`."""

        def combined(own: Expr, slot: Expr, column: Expr) -> Expr:
            theirs = other.buffer[other.line + column, slot]
            return function(own, theirs, slot, column, *(each[slot] for each in values))

        self.apply(combined)

    @T.inline
    def fold_own(self, values: Buffer, combine: Callable[[Expr, Expr], Expr]) -> None:
        """Combines the elements into row values."""
        for column in T.serial(self.count):
            for slot in self.each_slot():
                values[slot] = combine(values[slot], self.buffer[self.line + column, slot])

    @property
    def _extent(self) -> tuple[Expr, ...]:
        return self.address, self.count, self.in_use
