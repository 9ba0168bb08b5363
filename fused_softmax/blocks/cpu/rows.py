"""The CPU tile for a few long rows, with SIMD vectors along each row."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import CpuTile, call
from fused_softmax.blocks.scores import LOG2_E, Elementwise
from fused_softmax.runtime.language.tracing import Buffer, Expr

Addresses = Callable[[Expr], Expr]  # slot -> the address of that row


class Rows(CpuTile):
    """A row-major tile, of which `in_use` rows are valid. `capacity` must be a multiple of 16 lanes."""

    def __init__(self, slots: int, capacity: int, in_use: Expr = None) -> None:
        super().__init__(slots, capacity)
        self.in_use = slots if in_use is None else in_use
        self.buffer = T.alloc_local((slots, capacity), "float32")

    def each_slot(self) -> Any:
        return T.serial(self.in_use)

    def address(self, slot: Expr) -> Expr:
        return T.address_of(self.buffer[slot, 0])

    @T.inline
    def row_max(self) -> Buffer:
        maxima = self.row_values()
        for slot in self.each_slot():
            maxima[slot] = T.call_extern("float32", "row_max", self.address(slot), self.count)
        return maxima

    @T.inline
    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        sums = self.row_values()
        for slot in self.each_slot():
            row = (self.address(slot), self.count, shift[slot], scale * LOG2_E)
            sums[slot] = T.call_extern("float32", "row_exp2", *row)
        return sums

    def scale_rows(self, factors: Buffer) -> None:
        self.store_scaled(self.address, factors)

    @T.inline
    def apply(self, function: Elementwise) -> None:
        for slot in self.each_slot():
            for column in T.serial(self.count):
                self.buffer[slot, column] = function(self.buffer[slot, column], slot, column)

    @T.inline
    def add_scaled(self, rows: Addresses, factors: Buffer) -> None:
        """Adds each of `rows` times its factor. A row whose factor is 0 is not read, so it may hold NaN."""
        for slot in self.each_slot():
            if factors[slot] != 0:
                call("row_add_scaled", self.address(slot), rows(slot), self.count, factors[slot])

    @T.inline
    def store_scaled(self, to: Addresses, factors: Buffer) -> None:
        for slot in self.each_slot():
            call("row_times", to(slot), self.address(slot), self.count, factors[slot])
