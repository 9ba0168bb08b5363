"""What the online softmax asks of a tile of scores, in GPU registers or in a CPU's cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.masks import Mask, Span, keeps_in_tile
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.language.tracing import Buffer, Expr

LOG2_E = math.log2(math.e)
MINUS_INFINITY = -T.infinity("float32")

Elementwise = Callable[[Expr, Expr, Expr], Expr]  # (value, row, column) -> value


def scaled_exp(difference: Expr, scale: Expr) -> Expr:
    """Returns exp(scale * difference).

    The caller subtracts first: x * scale - max * scale would become an FMA that overflows on large scores.
    """
    if difference.dtype == "float64":
        return T.exp(difference * scale)
    return T.exp2(difference * (scale * LOG2_E))


class Scores(ABC):
    """A tile, of which a thread sees `slots` rows. *Row values* are a buffer with one value per slot."""

    slots: int
    accumulator = "float32"  # the dtype of row values

    @abstractmethod
    def row_max(self) -> Buffer:
        """Returns row values: the max of each whole row."""

    @abstractmethod
    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        """Replaces x by exp(scale * (x - shift)), and returns this thread's share of each row's sum."""

    @abstractmethod
    def scale_rows(self, factors: Buffer) -> None:
        """Multiplies each row by its entry of the row values `factors`."""

    @abstractmethod
    def apply(self, function: Elementwise) -> None:
        """Replaces each element by `function(value, row, column)`."""

    @abstractmethod
    def sum_shares(self, shares: Buffer) -> None:
        """Turns each thread's share of a row's sum into the whole sum."""

    @abstractmethod
    def each_slot(self) -> Any:
        """Returns a loop over the calling thread's slots."""

    @abstractmethod
    def row(self, slot: Expr) -> Expr:
        """Returns the row of the tile that the calling thread holds in `slot`."""

    @property
    @abstractmethod
    def leads_its_rows(self) -> Expr:
        """True for one thread of each row: the one that should store row values."""

    def row_values(self, fill: Expr = None) -> Buffer:
        """Returns new row values, which are all `fill`, or with None uninitialised.

        Example:
            p.exp_diff(p.row_values(0.0))
        """
        return self._new_row_values(self.accumulator, fill)

    @T.inline
    def _new_row_values(self, dtype: str, fill: Expr) -> Buffer:
        values = T.alloc_local((self.slots,), dtype)
        if fill is not None:
            for slot in self.each_slot():
                values[slot] = fill
        return values

    def zero(self) -> None:
        """Sets every element to 0."""
        self.apply(lambda *_: 0.0)

    def keep_spans(self, columns: Callable[[Expr], Span], first: Expr = 0) -> None:
        """Makes each row -inf outside `columns(row)`. The tile starts at `first`, a multiple of its width."""

        def masked(value: Expr, row: Expr, column: Expr) -> Expr:
            span = columns(row)
            column = first + column
            return T.Select(all_of(span.start <= column, column < span.stop), value, MINUS_INFINITY)

        self.apply(masked)

    def scale_and_mask(
        self, scale: Expr = 1.0, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)
    ) -> None:
        """Scales what `mask` keeps and makes the rest -inf. `origin` is the tile's place in the mask."""
        keeps = keeps_in_tile(mask, origin)

        def masked(value: Expr, row: Expr, column: Expr) -> Expr:
            # Selecting also hides a NaN.
            return T.Select(keeps(row, column), value * scale, T.cast(MINUS_INFINITY, self.accumulator))

        self.apply(masked)
