"""Arithmetic, masks and row reductions on a tile in registers. fragment.py adds the loads and stores."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce
from fused_softmax.blocks.lanes import Scope
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.masks import Mask, Span
from fused_softmax.blocks.row_values import Distribution, exact_dtype, is_integer
from fused_softmax.blocks.scalars import all_of, maximum
from fused_softmax.blocks.scores import MINUS_INFINITY, Elementwise, Scores, scaled_exp
from fused_softmax.blocks.states import State, States
from fused_softmax.runtime.language.inline_ptx import asm, opaque
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, threads_here

Combine = Callable[[Expr, Expr], Expr]
_WORD_BITS = 32


def _bits_from(first: Expr) -> Expr:
    """A word with the bits from `first` on set. Unlike C's shift, PTX's is defined past the word's width."""
    return asm("shl.b32 $r, -1, $0;", maximum(first, 0), result="uint32", pure=True)


class RegisterTile(Scores):
    """The computing half of a `Fragment`. `tile[register]` is one of the calling thread's elements."""

    # A subclass may give each run of `layout.lanes` threads a part of one tile. `layout` is then a part's.
    parts = (1, 1)  # down and across
    origin: tuple[Expr, Expr] = (0, 0)  # of the calling thread's part

    def __init__(self, layout: FragmentLayout, dtype: str = "float32") -> None:
        divides = T.get_thread_extent() % layout.lanes == 0 or threads_here() % layout.lanes == 0
        if not divides or T.get_thread_extents()[1:] != [1, 1]:
            raise ValueError(
                f"the kernel's threads must be a multiple of the layout's {layout.lanes} lanes, along x"
            )
        self.layout = layout
        self.dtype = dtype
        self.slots = layout.rows_per_lane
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

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        """Returns the (row, column) in the tile of one of the calling thread's registers."""
        row, column = self.layout.position(self.lane, register)
        return self.origin[0] + row, self.origin[1] + column

    def each_slot(self) -> Any:
        """Returns a loop over the calling thread's slots, which index row values.

        Example:
            for slot in scores.each_slot():
                with when(scores.leads_its_rows):
                    maxima[scores.row(slot)] = row_max[slot]
        """
        return T.unroll(self.slots)

    def row(self, slot: Expr) -> Expr:
        """Returns the row of the tile that the calling thread holds in `slot`. See `each_slot`."""
        return self.origin[0] + self.layout.row(self.lane, slot)

    @property
    def leads_its_rows(self) -> Expr:
        """A condition that holds for one thread per row: the one that should store the row's value."""
        in_first_strip = self.parts[1] == 1 or self.origin[1] == 0
        return all_of(self.lane % self.layout.lanes_per_row == 0, in_first_strip)

    def apply(self, function: Elementwise) -> None:
        """Replaces each element by `function(value, row, column)`.

        The row and the column count from the tile's corner, and may run past a tensor's edge.

        Example:
            scores.apply(lambda value, row, column: value + 0.5 * column)
        """
        self.apply_with_rows(function)

    def apply_with_rows(self, function: Callable[..., Expr], *values: Buffer) -> None:
        """Like `apply`, but `function` also gets its row's entry of each of the row values `values`.

        Raises:
            TypeError: One of `values` is no row values.
            ValueError: One comes from a fragment whose threads hold other rows.

        Example:
            scores.apply_with_rows(lambda x, row, column, at: T.Select(column == at, 1.0, 0.0), best.columns)
        """
        for each in values:
            self.require_own(each, "values")
        with self.each_chunk() as (count, first_column), T.unroll(count) as register:
            row, column = self.position(register)
            of_row = [each[self.layout.slot(register)] for each in values]
            self[register] = function(self[register], row, column + first_column, *of_row)

    def apply_with(self, other: "RegisterTile", function: Callable[..., Expr], *values: Buffer) -> None:
        """Like `apply_with_rows`, but `function` gets that element of `other`, a like tile, after its own."""
        with T.unroll(self.layout.registers) as register:
            of_row = [each[self.layout.slot(register)] for each in values]
            self[register] = function(self[register], other[register], *self.position(register), *of_row)

    @contextmanager
    def each_chunk(self, *alike: "RegisterTile") -> Iterator[tuple[int, Expr]]:
        """Yields how many registers to work on at once, and their first column. A subclass may loop."""
        yield self.layout.registers, 0

    def combine(self, other: "RegisterTile", function: Combine) -> None:
        """Replaces each element by `function(own, theirs)`, where `theirs` is that element of `other`.

        Raises:
            TypeError: `other` is no fragment.
            ValueError: `other` has another layout or dtype.

        Example:
            ds.combine(p, lambda dp, p: dp * p * scale)
        """
        if not isinstance(other, RegisterTile):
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

    def add(self, other: "RegisterTile") -> None:
        """Adds `other`, a fragment of the same layout and dtype, element by element."""
        self.combine(other, operator.add)

    def multiply(self, other: "RegisterTile") -> None:
        """Multiplies by `other`, a fragment of the same layout and dtype, element by element."""
        self.combine(other, operator.mul)

    def combine_rows(self, values: Buffer, function: Combine) -> None:
        """Replaces each element by `function(own, of_row)`, where `of_row` is its row's entry of `values`.

        Raises:
            TypeError: `values` are no row values.
            ValueError: `values` come from a fragment whose threads hold other rows.

        Example:
            p.combine_rows(p.load_row_values(lse, (b, h, top)), lambda s, lse: s * scale - lse)
        """
        self._map_rows(values, "values", function)

    def scale_rows(self, factors: Buffer) -> None:
        """Multiplies each row by its entry of the row values `factors`.

        Example:
            o.scale_rows(state.finish().normaliser)
        """
        self._map_rows(factors, "factors", operator.mul)

    def shift_rows(self, amounts: Buffer) -> None:
        """Subtracts from each row its entry of the row values `amounts`."""
        self._map_rows(amounts, "amounts", operator.sub)

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        """Replaces each element `x` by `exp(scale * (x - shift))`, where `shift` are row values.

        It subtracts before it scales, so that large scores do not overflow.

        Returns:
            Row values: the sum of the calling thread's own results in each row.

        Example:
            scores.exp_diff(lse)
        """
        self._require_floats("exp_diff")
        self._map_rows(shift, "shift", lambda value, amount: scaled_exp(value - amount, scale))
        return self._reduce_own(operator.add, 0.0)

    def scale_and_mask(
        self, scale: Expr = 1.0, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)
    ) -> None:
        """Scales the elements that a mask keeps, and makes the others `-inf`, even a NaN.

        Args:
            scale: The factor on the kept elements.
            mask: A `Mask`. None keeps every element.
            origin: The (row, column) of the tile's corner, in the mask's coordinates.

        Example:
            s.scale_and_mask(mask=mask, origin=(top, step * TILE))
        """
        self._require_floats("scale_and_mask")
        super().scale_and_mask(scale, mask, origin)

    def keep_spans(self, columns: Callable[[Expr], Span], first: Expr = 0) -> None:
        """Makes each row `-inf` outside one span of columns, in about one instruction per element.

        Args:
            columns: A function from a row of the tile to the `Span` that the row keeps.
            first: The tile's first column, in the spans' coordinates: a multiple of the tile's width.

        Example:
            scores.keep_spans(lambda row: Span(row, row + 20))
        """
        self._require_floats("keep_spans")
        self.keep_held(self.held_spans(columns), first)

    def held_spans(self, columns: Callable[[Expr], Span]) -> list[Span]:
        """Returns each slot's span, counted in its lane's own elements.

        This is the half of `keep_spans` that is the same for every tile along the rows.
        """
        spans = []
        for slot in range(self.slots):
            span = columns(self.row(slot))
            edges = [settled(edge - self.origin[1]) for edge in (span.start, span.stop)]
            start, stop = (opaque(self.layout.held_before(self.lane, edge)) for edge in edges)
            spans.append(Span(start, stop))
        return spans

    def keep_held(self, spans: list[Span], first: Expr) -> None:
        """Masks by `held_spans`, as words of bits, which ptxas moves into predicates seven at a time."""
        layout = self.layout
        per_row = layout.registers // self.slots
        skipped = settled(first // layout.lanes_per_row)
        for (slot, span), lowest in itertools.product(enumerate(spans), range(0, per_row, _WORD_BITS)):
            start, stop = (_bits_from(edge - skipped - lowest) for edge in (span.start, span.stop))
            bits = settled(start & ~stop)
            with T.unroll(min(per_row - lowest, _WORD_BITS)) as bit:
                register = layout.register(slot, lowest + bit)
                keeps = (bits & (T.uint32(1) << T.Cast("uint32", bit))) != 0
                self[register] = T.Select(keeps, self[register], T.cast(MINUS_INFINITY, self.dtype))

    def row_max(self) -> Buffer:
        """Returns row values: the max of each whole row, whatever number of lanes share it.

        Raises:
            ValueError: Only some of a row's threads would reach the call, or the tile is in strips.

        Example:
            row_max = scores.row_max()
        """
        lowest = T.min_value(exact_dtype(self.dtype)) if is_integer(self.dtype) else MINUS_INFINITY
        maxima = self._reduce_own(T.max, lowest)
        self.across_lanes(maxima, T.max)
        return maxima

    def row_sum(self) -> Buffer:
        """Returns row values: the sum of each whole row. It is refused where `row_max` is."""
        sums = self._reduce_own(operator.add, 0.0)
        self.sum_shares(sums)
        return sums

    def sum_shares(self, shares: Buffer) -> None:
        self.across_lanes(shares, operator.add)

    @T.inline
    def fold_own(self, values: Buffer, combine: Combine) -> None:
        """Combines the calling thread's elements into row values."""
        for register in T.unroll(self.layout.registers):
            slot = T.meta_var(self.layout.slot(register))
            values[slot] = combine(values[slot], T.cast(self[register], values.dtype))

    def across_lanes(self, values: Buffer, combine: Combine) -> None:
        """Combines the row values of the threads that share a row."""
        self.reduce_states(States((values,)), lambda a, b: (combine(a[0], b[0]),))

    def reduce_states(self, states: States, combine: Callable[[State, State], State]) -> None:
        """Combines the states, one per slot, of the threads that share a row."""
        if self.parts[1] > 1:
            raise ValueError(
                f"no row reduction of {self._distribution}, since a strip has only part of a row: use "
                f"{self.parts[1]} times the rows, or fewer threads"
            )
        if Trace.current() and self.layout.scope > Scope.WARP:
            require_whole_block("a reduction across warps")
        all_reduce(states, combine, self.layout.lanes_per_row)

    def typed_row_values(self, dtype: str) -> Buffer:
        """Returns new, uninitialised row values of another dtype than the accumulator's."""
        return self._new_row_values(dtype, None)

    def require_own(self, values: Buffer, name: str) -> None:
        """Refuses `values` unless they are row values of this tile's rows."""
        self._distribution.require_own(values, name)

    def _allocate(self) -> Buffer:
        return T.alloc_local((self.layout.registers,), self.dtype)

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        return (register,)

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
        self.require_own(values, name)
        with T.unroll(self.layout.registers) as register:
            self[register] = function(self[register], values[self.layout.slot(register)])

    @T.inline
    def _reduce_own(self, combine: Combine, identity: Expr) -> Buffer:
        values = self._new_row_values(exact_dtype(self.dtype), identity)
        self.fold_own(values, combine)
        return values
