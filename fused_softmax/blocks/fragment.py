"""A tile held in the registers of a group of GPU threads."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce, require_block_together
from fused_softmax.blocks.lanes import Lanes, Scope
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.masks import Mask, Span
from fused_softmax.blocks.row_values import Distribution, exact_dtype, is_integer
from fused_softmax.blocks.scalars import all_of, maximum
from fused_softmax.blocks.scores import MINUS_INFINITY, Elementwise, Scores, scaled_exp
from fused_softmax.blocks.states import States
from fused_softmax.blocks.tile import Tile, require_index
from fused_softmax.runtime.language.inline_ptx import asm, opaque
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, threads_here, when
from fused_softmax.runtime.targets import VECTOR_BYTES

Combine = Callable[[Expr, Expr], Expr]
_WORD = 32


def _bits_from(first: Expr) -> Expr:
    """A word with the bits from `first` on set. Unlike C's shift, PTX's is defined past the word's width."""
    return asm("shl.b32 $r, -1, $0;", maximum(first, 0), result="uint32", pure=True)


class Fragment(Scores):
    """A tile in registers. Make it inside `T.Kernel`. `fragment[register]` is the calling thread's element.

    A block with more threads than `layout.lanes` holds several independent tiles, one for each run
    of that many threads.
    """

    # A subclass may instead give each run of lanes a part of one tile, and `layout` is then a part's.
    parts = (1, 1)  # down and across
    origin: tuple[Expr, Expr] = (0, 0)  # of the calling thread's part

    def __init__(self, layout: FragmentLayout, dtype: str = "float32") -> None:
        divides = T.get_thread_extent() % layout.lanes == 0 or threads_here() % layout.lanes == 0
        if not divides or T.get_thread_extents()[1:] != [1, 1]:
            raise ValueError(
                f"the kernel's threads must be a multiple of the layout's {layout.lanes} lanes, along x"
            )
        self.layout, self.dtype, self.slots = layout, dtype, layout.rows_per_lane
        self.accumulator = "float64" if dtype == "float64" else "float32"
        self.lane = T.get_thread_binding() % layout.lanes
        self.buffer = self._allocate()

    def __getitem__(self, register: Expr) -> Expr:
        return self.buffer[self._index(register)]

    def __setitem__(self, register: Expr, value: Expr) -> None:
        T.buffer_store(self.buffer, T.cast(value, self.dtype), list(self._index(register)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.rows * self.parts[0], self.layout.cols * self.parts[1]

    def row(self, slot: Expr) -> Expr:
        return self.origin[0] + self.layout.row(self.lane, slot)

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        row, column = self.layout.position(self.lane, register)
        return self.origin[0] + row, self.origin[1] + column

    @property
    def leads_its_rows(self) -> Expr:
        return all_of(self.lane % self.layout.lanes_per_row == 0, self.parts[1] == 1 or self.origin[1] == 0)

    def each_slot(self) -> Any:
        return T.unroll(self.slots)

    def load_row_values(self, buffer: Buffer, origin: tuple[Expr, ...], fill: Expr = 0.0) -> Buffer:
        """Row values from the last axis of `buffer`, from the index `origin` on. `fill` lies past its end."""
        require_index("origin", origin, buffer)
        dtype = exact_dtype(buffer.dtype) if is_integer(self.dtype) else self.accumulator
        values = self._new_row_values(dtype, fill)
        with self.each_slot() as slot:
            index = [*origin[:-1], origin[-1] + self.row(slot)]
            with when(index[-1] < buffer.shape[-1]):
                T.buffer_store(values, T.cast(buffer[tuple(index)], dtype), [slot])
        return values

    def store_row_values(self, values: Buffer, buffer: Buffer, origin: tuple[Expr, ...]) -> None:
        """Writes row values along the last axis of `buffer`, from the index `origin` to its end at most."""
        self._distribution.require_own(values, "values")
        require_index("origin", origin, buffer)
        with self.each_slot() as slot:
            index = [*origin[:-1], origin[-1] + self.row(slot)]
            with when(all_of(self.leads_its_rows, index[-1] < buffer.shape[-1])):
                T.buffer_store(buffer, T.cast(values[slot], buffer.dtype), index)

    def apply(self, function: Elementwise) -> None:
        with self.each_chunk() as (count, first_column), T.unroll(count) as register:
            row, column = self.position(register)
            self[register] = function(self[register], row, column + first_column)

    @contextmanager
    def each_chunk(self, *alike: "Fragment") -> Iterator[tuple[int, Expr]]:
        """Gives how many registers to work on at once, and their first column. A subclass may loop."""
        yield self.layout.registers, 0

    def combine(self, other: "Fragment", function: Combine) -> None:
        """Replaces each element by `function(own, other's)`."""
        if not isinstance(other, Fragment):
            raise TypeError(
                "other must be a fragment: for row values use combine_rows, and for a number apply"
            )
        if (other.dtype, other._distribution) != (self.dtype, self._distribution):
            raise ValueError(
                f"other must be {self.dtype}, {self._distribution}, but is {other.dtype}, "
                f"{other._distribution}: copy_to such a fragment first"
            )
        with T.unroll(self.layout.registers) as register:
            self[register] = function(self[register], other[register])

    def add(self, other: "Fragment") -> None:
        self.combine(other, operator.add)

    def multiply(self, other: "Fragment") -> None:
        self.combine(other, operator.mul)

    def combine_rows(self, values: Buffer, function: Combine) -> None:
        """Replaces each element by `function(own, its row's value)`."""
        self._map_rows(values, "values", function)

    def scale_and_mask(
        self, scale: Expr = 1.0, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)
    ) -> None:
        self._require_floats("scale_and_mask")
        super().scale_and_mask(scale, mask, origin)

    def keep_spans(self, columns: Callable[[Expr], Span], first: Expr = 0) -> None:
        self._require_floats("keep_spans")
        self.keep_held(self.held_spans(columns), first)

    def held_spans(self, columns: Callable[[Expr], Span]) -> list[Span]:
        """The half of `keep_spans` that all tiles share: each slot's span, counted in its lane's elements."""
        spans = (columns(self.row(slot)) for slot in range(self.slots))
        edges = ([settled(x - self.origin[1]) for x in (span.start, span.stop)] for span in spans)
        return [Span(*(opaque(self.layout.held_before(self.lane, x)) for x in pair)) for pair in edges]

    def keep_held(self, spans: list[Span], first: Expr) -> None:
        """Masks by `held_spans`, as words of bits, which ptxas moves into predicates seven at a time."""
        layout, count = self.layout, self.layout.registers // self.slots
        skipped = settled(first // layout.lanes_per_row)
        for (slot, span), lowest in itertools.product(enumerate(spans), range(0, count, _WORD)):
            start, stop = (_bits_from(x - skipped - lowest) for x in (span.start, span.stop))
            bits = settled(start & ~stop)
            with T.unroll(min(count - lowest, _WORD)) as bit:
                register = layout.register(slot, lowest + bit)
                keeps = bits & T.uint32(1) << T.Cast("uint32", bit) != 0
                self[register] = T.Select(keeps, self[register], T.cast(MINUS_INFINITY, self.dtype))

    def scale_rows(self, factors: Buffer) -> None:
        self._map_rows(factors, "factors", operator.mul)

    def shift_rows(self, amounts: Buffer) -> None:
        """Subtracts each row's amount from it."""
        self._map_rows(amounts, "amounts", operator.sub)

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        self._require_floats("exp_diff")
        self._map_rows(shift, "shift", lambda value, amount: scaled_exp(value - amount, scale))
        return self._reduce_own(operator.add, 0.0)

    def row_max(self) -> Buffer:
        lowest = T.min_value(exact_dtype(self.dtype)) if is_integer(self.dtype) else MINUS_INFINITY
        maxima = self._reduce_own(T.max, lowest)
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
        if self.parts[1] > 1:
            raise ValueError(
                f"no row reduction of {self._distribution}, since a strip has only part of a row: use "
                f"{self.parts[1]} times the rows, or fewer threads"
            )
        if Trace.current() and self.layout.scope > Scope.WARP:
            require_whole_block("a reduction across warps")
        all_reduce(States((values,)), lambda a, b: (combine(a[0], b[0]),), self.layout.lanes_per_row)

    @T.inline
    def load(self, tile: Tile, fill: Expr = 0) -> None:
        """Loads from `tile`. Elements beyond its edge become `fill`."""
        width, dtype = self._vector_width(tile), tile.buffer.dtype
        fills_late = T.meta_var(is_integer(dtype) and not is_integer(self.dtype))  # no integer holds -inf
        padding = T.cast(0 if fills_late else fill, dtype)
        # Converting only after the last load keeps all of them in flight together.
        raw = T.alloc_local((self.layout.registers,), dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.position(vector * width)
            for i in T.unroll(width):
                raw[vector * width + i] = padding
            if tile.contains(row, column):  # a vectorised T.if_then_else may load before it tests
                for i in T.vectorized(width):
                    raw[vector * width + i] = tile.buffer[tile.index(row, column + i)]
        for register in T.unroll(self.layout.registers):
            self[register] = raw[register]
        if fills_late:
            own_fill = T.cast(fill, self.dtype)
            self.apply(lambda value, *position: T.Select(tile.contains(*position), value, own_fill))

    @T.inline
    def store(self, tile: Tile) -> None:
        """Stores to `tile`. Elements beyond its edge are dropped."""
        width = self._vector_width(tile)
        raw = T.alloc_local((width,), tile.buffer.dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.position(vector * width)
            for i in T.unroll(width):
                raw[i] = self[vector * width + i]
            if tile.contains(row, column):
                index = T.meta_var(tile.in_row(row))
                for i in T.vectorized(width):
                    tile.buffer[index(column + i)] = raw[i]

    @T.inline
    def atomic_add(self, tile: Tile) -> None:
        """Adds the fragment to a float32 tile in global memory, within that tile's edges."""
        width, layout = self._atomic_width(tile), self.layout
        run = T.alloc_local((width,), "float32")
        for slot in self.each_slot():  # row by row, so that each address is computed once
            if tile.has_row(self.row(slot)):
                for vector in T.unroll(layout.registers // self.slots // width):
                    register = layout.register(slot, vector * width)
                    column = self.position(register)[1]
                    for i in list(range(width)):
                        run[i] = self[register + i]
                    if column < tile.extent[1]:
                        add = T.meta_var(T.atomic_addx2 if width == 2 else T.atomic_add)
                        add(tile.buffer[tile.index(self.row(slot), column)], run[0])

    @T.inline
    def copy_to(self, target: "Fragment") -> None:
        """Hands the values over, in registers if the layouts agree and through shared memory if not."""
        if target._distribution == self._distribution:
            for register in T.unroll(self.layout.registers):
                target[register] = self[register]
        else:
            staging = self._staging_for(target)
            T.sync_threads()  # in a loop, others may still be reading the previous tile
            self.store(staging)
            T.sync_threads()
            target.load(staging)

    def _allocate(self) -> Buffer:
        return T.alloc_local((self.layout.registers,), self.dtype)

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        return (register,)

    def _vector_width(self, tile: Tile) -> int:
        if not isinstance(tile, Tile):
            raise TypeError(f"tile must be a Tile, such as Tile(buffer, origin), not {type(tile).__name__}")
        width = math.gcd(self.layout.run, tile.vector, VECTOR_BYTES // tile.buffer.dtype.bytes)
        tile.require_vectors(width)
        return width

    def _atomic_width(self, tile: Tile) -> int:
        width = math.gcd(self._vector_width(tile), 2)
        if tile.buffer.dtype != "float32" or tile.buffer.scope() != "global":
            raise ValueError("tile must be float32 and in global memory: sum in float32, and convert later")
        return width

    @property
    def _distribution(self) -> Distribution:
        return Distribution(self.layout, self.parts)

    def _new_row_values(self, dtype: str, fill: Expr) -> Buffer:
        return self._distribution.claim(super()._new_row_values(dtype, fill))

    def _require_floats(self, method: str) -> None:
        if is_integer(self.dtype):
            raise TypeError(
                f"{method} needs floats, and the fragment is {self.dtype}: copy_to a float32 fragment, or "
                "use apply"
            )

    def _map_rows(self, values: Buffer, name: str, function: Combine) -> None:
        self._distribution.require_own(values, name)
        with T.unroll(self.layout.registers) as register:
            self[register] = function(self[register], values[self.layout.slot(register)])

    @T.inline
    def _reduce_own(self, combine: Combine, identity: Expr) -> Buffer:
        values = self._new_row_values(exact_dtype(self.dtype), identity)
        self.fold_own(values, combine)
        return values

    def _staging_for(self, target: "Fragment") -> Tile:
        if {self.parts, target.parts} != {(1, 1)}:
            raise ValueError(f"target must also be {self._distribution}: otherwise, store and load a tile")
        if Trace.current():
            require_whole_block("copy_to between layouts")
        rows, cols, lanes = shape = (self.layout.rows, self.layout.cols, self.layout.lanes)
        if (target.layout.rows, target.layout.cols, target.layout.lanes) != shape:
            raise ValueError(f"target must also be {rows}x{cols} on {lanes} lanes, not {target.layout!r}")
        tiles = T.get_thread_extent() // lanes
        require_block_together([Lanes(lanes, index * lanes) for index in range(tiles)])
        buffer = T.alloc_shared((tiles, rows, cols), target.dtype)
        return Tile(buffer, (T.get_thread_binding() // lanes, 0, 0), vector=cols)
