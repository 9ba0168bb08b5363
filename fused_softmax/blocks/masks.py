"""Which elements of a matrix of scores count. Indices may be Python integers or TIR expressions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.tracing import Expr


@dataclass(frozen=True)
class Span:
    """The indices from `start` up to, but not including, `stop`."""

    start: Expr
    stop: Expr

    def tiles(self, size: int) -> "Span":
        """The tiles of `size` that hold any of these indices, which must not be negative."""
        first = quotient(self.start, size)
        # An empty span gets no tile, even when it lies in the middle of one.
        most = first + maximum(self.stop - self.start, 0)
        return Span(first, minimum(quotient(maximum(self.stop, self.start) + size - 1, size), most))


class Mask(ABC):
    """A set of elements. Masks combine with `&`. Only `keeps` is exact; the rest lets a kernel save work."""

    @abstractmethod
    def keeps(self, row: Expr, column: Expr) -> Expr: ...

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        """True only if no element of this tile needs the test."""
        return False

    def narrow(self, rows: Span, columns: Span) -> Span:
        """The part of `columns` outside which `rows` keep nothing."""
        return columns

    def __and__(self, other: "Mask") -> "Mask":
        return _Both(self, other)


@dataclass(frozen=True)
class Bounds(Mask):
    """The first `rows` rows and `cols` columns. None is no limit."""

    rows: Expr = None
    cols: Expr = None

    def keeps(self, row: Expr, column: Expr) -> Expr:
        return all_of(self.rows is None or row < self.rows, self.cols is None or column < self.cols)

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        return self.keeps(rows.stop - 1, columns.stop - 1)

    def narrow(self, rows: Span, columns: Span) -> Span:
        return columns if self.cols is None else Span(columns.start, minimum(columns.stop, self.cols))


@dataclass(frozen=True)
class Band(Mask):
    """Row `i` keeps columns `i + offset - left` to `i + offset + right`, inclusive. None is no limit.

    Causal is `right=0`. An `offset` of 0 aligns top-left, and `cols - rows` bottom-right.
    """

    left: Expr = None
    right: Expr = None
    offset: Expr = 0

    def keeps(self, row: Expr, column: Expr) -> Expr:
        return all_of(
            self.left is None or column >= self._first(row),
            self.right is None or column <= self._last(row),
        )

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        return all_of(
            self.left is None or columns.start >= self._first(rows.stop - 1),
            self.right is None or columns.stop - 1 <= self._last(rows.start),
        )

    def narrow(self, rows: Span, columns: Span) -> Span:
        return Span(
            columns.start if self.left is None else maximum(columns.start, self._first(rows.start)),
            columns.stop if self.right is None else minimum(columns.stop, self._last(rows.stop - 1) + 1),
        )

    def transposed(self) -> "Band":
        """The same elements with rows and columns exchanged: which queries see a key."""
        return Band(self.right, self.left, -self.offset)

    def _first(self, row: Expr) -> Expr:
        return row + self.offset - self.left

    def _last(self, row: Expr) -> Expr:
        return row + self.offset + self.right


@dataclass(frozen=True)
class BooleanTile(Mask):
    """Keeps where `tile` holds True or non-zero, and nothing beyond its edge."""

    tile: Tile

    def keeps(self, row: Expr, column: Expr) -> Expr:
        flag = T.cast(self.tile.buffer[self.tile.index(row, column)], "bool")
        return T.if_then_else(self.tile.contains(row, column), flag, False)


@dataclass(frozen=True)
class Predicate(Mask):
    """Keeps where `function(row, column)` is true."""

    function: Callable[[Expr, Expr], Expr]

    def keeps(self, row: Expr, column: Expr) -> Expr:
        return self.function(row, column)


@dataclass(frozen=True)
class _Both(Mask):
    first: Mask
    second: Mask

    def keeps(self, row: Expr, column: Expr) -> Expr:
        return all_of(self.first.keeps(row, column), self.second.keeps(row, column))

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        return all_of(self.first.keeps_all(rows, columns), self.second.keeps_all(rows, columns))

    def narrow(self, rows: Span, columns: Span) -> Span:
        return self.second.narrow(rows, self.first.narrow(rows, columns))
