"""A tile held in the registers of a group of GPU threads."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce, require_block_together
from fused_softmax.blocks.lanes import Lanes
from fused_softmax.blocks.layout import MMA_ROWS, FragmentLayout
from fused_softmax.blocks.masks import Span
from fused_softmax.blocks.scalars import maximum
from fused_softmax.blocks.scores import MINUS_INFINITY, Elementwise, Scores, scaled_exp
from fused_softmax.blocks.states import States
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.inline_ptx import asm, opaque
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Buffer, Expr, settled, threads_here

Combine = Callable[[Expr, Expr], Expr]
_WORD = 32


def _bits_from(first: Expr) -> Expr:
    """Unlike C's shift, PTX's is defined past the word's width."""
    return asm("shl.b32 $r, -1, $0;", maximum(first, 0), result="uint32", pure=True)


class Fragment(Scores):
    """Make it inside `T.Kernel`. `fragment[register]` is the calling thread's own element.

    A block with more threads than `layout.lanes` holds several independent tiles, one for each run
    of that many threads.
    """

    origin: tuple[Expr, Expr] = (0, 0)  # of these lanes' part, where several runs of lanes share a tile

    def __init__(self, layout: FragmentLayout, dtype: str = "float32") -> None:
        divides = T.get_thread_extent() % layout.lanes == 0 or threads_here() % layout.lanes == 0
        if not divides or T.get_thread_extents()[1:] != [1, 1]:
            raise ValueError(
                f"the kernel's threads must be a multiple of the layout's {layout.lanes} lanes, along x"
            )
        self.layout, self.dtype, self.slots = layout, dtype, layout.rows_per_lane
        self.lane = T.get_thread_binding() % layout.lanes
        self.buffer = self._allocate()

    def __getitem__(self, register: Expr) -> Expr:
        return self.buffer[self._index(register)]

    def __setitem__(self, register: Expr, value: Expr) -> None:
        T.buffer_store(self.buffer, T.cast(value, self.dtype), list(self._index(register)))

    def row(self, slot: Expr) -> Expr:
        return self.origin[0] + self.layout.row(self.lane, slot)

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        row, column = self.layout.position(self.lane, register)
        return self.origin[0] + row, self.origin[1] + column

    @property
    def leads_its_rows(self) -> Expr:
        return self.lane % self.layout.lanes_per_row == 0

    def each_slot(self) -> Any:
        return T.unroll(self.slots)

    @T.inline
    def apply(self, function: Elementwise) -> None:
        for register in T.unroll(self.layout.registers):
            self[register] = function(self[register], *self.position(register))

    def keep_spans(self, columns: Callable[[Expr], Span], first: Expr = 0) -> None:
        self.keep_held(self.held_spans(columns), first)

    def held_spans(self, columns: Callable[[Expr], Span]) -> list[Span]:
        """The half of `keep_spans` that all tiles share: each slot's span, counted in its lane's elements."""
        spans = (columns(self.row(slot)) for slot in range(self.slots))
        edges = ([settled(x - self.origin[1]) for x in (span.start, span.stop)] for span in spans)
        return [Span(*(opaque(self.layout.held_before(self.lane, x)) for x in pair)) for pair in edges]

    def keep_held(self, spans: list[Span], first: Expr) -> None:
        """A row's mask becomes words of bits, which ptxas moves into predicates seven at a time."""
        layout, count = self.layout, self.layout.registers // self.slots
        passed = settled(first // layout.lanes_per_row)
        for (slot, span), lowest in itertools.product(enumerate(spans), range(0, count, _WORD)):
            start, stop = (_bits_from(x - passed - lowest) for x in (span.start, span.stop))
            bits = settled(start & ~stop)
            with T.unroll(min(count - lowest, _WORD)) as bit:
                register = layout.register(slot, lowest + bit)
                keeps = bits & T.uint32(1) << T.Cast("uint32", bit) != 0
                self[register] = T.Select(keeps, self[register], T.cast(MINUS_INFINITY, self.dtype))

    @T.inline
    def scale_rows(self, factors: Buffer) -> None:
        for register in T.unroll(self.layout.registers):
            self[register] *= factors[self.layout.slot(register)]

    @T.inline
    def shift_rows(self, amounts: Buffer) -> None:
        """Subtracts each row's amount from it."""
        for register in T.unroll(self.layout.registers):
            self[register] -= amounts[self.layout.slot(register)]

    @T.inline
    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        for register in T.unroll(self.layout.registers):
            self[register] = scaled_exp(self[register] - shift[self.layout.slot(register)], scale)
        return self._reduce_own(operator.add, 0.0)

    def row_max(self) -> Buffer:
        maxima = self._reduce_own(T.max, MINUS_INFINITY)
        self.across_lanes(maxima, T.max)
        return maxima

    def row_sum(self) -> Buffer:
        sums = self._reduce_own(operator.add, 0.0)
        self.sum_shares(sums)
        return sums

    def sum_shares(self, shares: Buffer) -> None:
        self.across_lanes(shares, operator.add)

    @T.inline
    def fold_own(self, values: Buffer, combine: Combine) -> None:
        """Combines this thread's elements into row values."""
        for register in T.unroll(self.layout.registers):
            slot = T.meta_var(self.layout.slot(register))
            values[slot] = combine(values[slot], T.cast(self[register], values.dtype))

    def across_lanes(self, values: Buffer, combine: Combine) -> None:
        """Combines the row values of the threads that share a row."""
        all_reduce(States((values,)), lambda a, b: (combine(a[0], b[0]),), self.layout.lanes_per_row)

    @T.inline
    def load(self, tile: Tile, fill: Expr = 0) -> None:
        """Elements beyond the tile's edge become `fill`."""
        width, dtype = self._vector_width(tile), tile.buffer.dtype
        padding = T.cast(fill, dtype)
        # Converting only after the last load keeps all of them in flight together.
        raw = T.alloc_local((self.layout.registers,), dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.layout.position(self.lane, vector * width)
            for i in T.unroll(width):
                raw[vector * width + i] = padding
            if tile.contains(row, column):  # a vectorised T.if_then_else may load before it tests
                for i in T.vectorized(width):
                    raw[vector * width + i] = tile.buffer[tile.index(row, column + i)]
        for register in T.unroll(self.layout.registers):
            self[register] = raw[register]

    @T.inline
    def store(self, tile: Tile) -> None:
        """Elements beyond the tile's edge are dropped."""
        width = self._vector_width(tile)
        raw = T.alloc_local((width,), tile.buffer.dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.layout.position(self.lane, vector * width)
            for i in T.unroll(width):
                raw[i] = self[vector * width + i]
            if tile.contains(row, column):
                for i in T.vectorized(width):
                    tile.buffer[tile.index(row, column + i)] = raw[i]

    @T.inline
    def copy_to(self, target: "Fragment") -> None:
        """Hands the values over, in registers if the layouts agree and through shared memory if not."""
        if target.layout == self.layout:
            for register in T.unroll(self.layout.registers):
                target[register] = self[register]
        else:
            staging = self._staging_for(target)
            T.sync_threads()  # in a loop, others may still be reading the last round
            self.store(staging)
            T.sync_threads()
            target.load(staging)

    def _allocate(self) -> Buffer:
        return T.alloc_local((self.layout.registers,), self.dtype)

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        return (register,)

    def _vector_width(self, tile: Tile) -> int:
        return math.gcd(self.layout.run, tile.vector, VECTOR_BYTES // tile.buffer.dtype.bytes)

    @T.inline
    def _reduce_own(self, combine: Combine, identity: Expr) -> Buffer:
        values = self.row_values(identity)
        self.fold_own(values, combine)
        return values

    def _staging_for(self, target: "Fragment") -> Tile:
        rows, cols, lanes = shape = (self.layout.rows, self.layout.cols, self.layout.lanes)
        if (target.layout.rows, target.layout.cols, target.layout.lanes) != shape:
            raise ValueError(f"target must also be {rows}x{cols} on {lanes} lanes, not {target.layout!r}")
        tiles = T.get_thread_extent() // lanes
        require_block_together([Lanes(lanes, index * lanes) for index in range(tiles)])
        buffer = T.alloc_shared((tiles, rows, cols), target.dtype)
        return Tile(buffer, (T.get_thread_binding() // lanes, 0, 0), vector=cols)


class MmaFragment(Fragment):
    """A fragment on all the threads that make it. `buffer` is an accumulator or left operand of `T.gemm`.

    Use `GemmWarpPolicy.FullRow`, and give `buffer` to nothing but `T.gemm`: under automatic warp
    specialisation on sm_90a, TileLang silently drops its other operations on a pinned layout.
    """

    def __init__(self, rows: int, cols: int, dtype: str = "float32") -> None:
        super().__init__(FragmentLayout.tensor_core(rows, cols, threads_here()), dtype)

    def _allocate(self) -> Buffer:
        buffer = T.alloc_fragment((self.layout.rows, self.layout.cols), self.dtype)
        pinned = self.layout.to_tilelang() if self.dtype == "float32" else self._as_left_operand()
        T.annotate_layout({buffer: pinned})  # so that TileLang refuses a product that wants another
        return buffer

    def _as_left_operand(self) -> Any:
        """The same owners, but a warp's 16x16 blocks follow each other down the columns."""
        layout, square = self.layout, FragmentLayout.tensor_core(MMA_ROWS, MMA_ROWS)
        blocks = layout.rows_per_lane // 2

        def register(row: Expr, column: Expr) -> Expr:
            block = column // MMA_ROWS * blocks + row // MMA_ROWS % blocks
            return block * square.registers + square.owner(row % MMA_ROWS, column % MMA_ROWS)[1]

        shape = (layout.rows, layout.cols)
        return T.Fragment(
            shape, forward_thread_fn=lambda i, j: layout.owner(i, j)[0], forward_index_fn=register
        )

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        # Lowering reduces this to the register again. It must mention the thread, or TileLang
        # takes the statement for a scalar one and runs it on one thread only.
        return self.layout.position(self.lane, register)
