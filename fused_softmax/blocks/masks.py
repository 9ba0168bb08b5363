"""Which elements of a matrix of scores count. Indices may be Python integers or TIR expressions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, require_pair
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.tracing import Expr

Keeps = Callable[[Expr, Expr], Expr]  # whether the element at a row and a column of a tile counts


@dataclass(frozen=True)
class Span:
    """A half-open range of rows, columns or tiles.

    Args:
        start: The first index.
        stop: The index after the last. The span is empty unless it is above `start`.

    Attributes:
        start, stop: As given.

    Members:
        tiles

    Example:
        >>> from fused_softmax.blocks import Span
        >>> Span(100, 200).tiles(64)
        Span(start=1, stop=4)
    """

    start: Expr
    stop: Expr

    def tiles(self, size: int) -> "Span":
        """Returns the `Span` of the tiles of `size` that hold any of these indices. None may be negative."""
        first = quotient(self.start, size)
        # An empty span gets no tile, even when it lies in the middle of one.
        max_stop = first + maximum(self.stop - self.start, 0)
        return Span(first, minimum(quotient(maximum(self.stop, self.start) + size - 1, size), max_stop))


class Mask(ABC):
    """The base class of masks, which say what elements of a matrix of scores count.

    `a & b` keeps what both keep. Indices may be Python integers or TIR expressions. Only `keeps` is exact:
    the other two methods let a kernel skip tiles and tests, and a subclass need not override them.

    Members:
        keeps, keeps_all, narrow

    Example:
        >>> from fused_softmax.blocks import Band, Bounds, Span
        >>> mask = Bounds(cols=1000) & Band(left=100, right=0)
        >>> mask.keeps(300, 250), mask.keeps(300, 301)
        (True, False)
        >>> rows = Span(256, 320)
        >>> mask.narrow(rows, Span(0, 1024)).tiles(32)  # the tiles to visit
        Span(start=4, stop=10)
        >>> mask.keeps_all(rows, Span(224, 256))  # this one needs no test
        True
    """

    @abstractmethod
    def keeps(self, row: Expr, column: Expr) -> Expr:
        """Returns the condition that the element at `row` and `column` counts."""

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        """Returns a condition that holds only if all of the tile of the spans `rows` and `columns` counts."""
        return False

    def narrow(self, rows: Span, columns: Span) -> Span:
        """Returns the part of the span `columns` outside which the span `rows` keeps nothing."""
        return columns

    def __and__(self, other: "Mask") -> "Mask":
        return _Both(self, other)


@dataclass(frozen=True)
class Bounds(Mask):
    """A `Mask` that keeps the first rows and columns.

    Args:
        rows, cols: How many rows and columns count. None is no limit.

    Example:
        >>> from fused_softmax.blocks import Bounds
        >>> [Bounds(cols=2).keeps(0, column) for column in range(3)]
        [True, True, False]
    """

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
    """A `Mask` that keeps a band around the diagonal: a causal mask, or a sliding window.

    Row `i` keeps the columns from `i + offset - left` to `i + offset + right`, both inclusive.

    Args:
        left: How many columns before the diagonal count. None is no limit.
        right: How many columns after the diagonal count. None is no limit, and 0 is causal.
        offset: Row 0's column on the diagonal. 0 aligns top-left, and `cols - rows` aligns bottom-right.
        chunk: If given, the columns are cut into chunks of this many, and a row keeps only those in the chunk
            that its diagonal is in.
        chunk_start: A column at which a chunk starts.

    Members:
        transposed

    Example:
        >>> from fused_softmax.blocks import Band
        >>> window = Band(left=2, right=0)
        >>> [key for key in range(10) if window.keeps(5, key)]
        [3, 4, 5]
        >>> [query for query in range(10) if window.transposed().keeps(5, query)]
        [5, 6, 7]
    """

    left: Expr = None
    right: Expr = None
    offset: Expr = 0
    chunk: Expr = None
    chunk_start: Expr = 0

    def keeps(self, row: Expr, column: Expr) -> Expr:
        return all_of(
            self._is_open_left or column >= self._first(row),
            self._is_open_right or column <= self._last(row),
        )

    def keeps_all(self, rows: Span, columns: Span) -> Expr:
        return all_of(
            self._is_open_left or columns.start >= self._first(rows.stop - 1),
            self._is_open_right or columns.stop - 1 <= self._last(rows.start),
        )

    def narrow(self, rows: Span, columns: Span) -> Span:
        return Span(
            columns.start if self._is_open_left else maximum(columns.start, self._first(rows.start)),
            columns.stop if self._is_open_right else minimum(columns.stop, self._last(rows.stop - 1) + 1),
        )

    def transposed(self) -> "Band":
        """Returns the band with rows and columns exchanged, which says what queries see a key."""
        return Band(self.right, self.left, -self.offset, self.chunk, self.chunk_start - self.offset)

    @property
    def _is_open_left(self) -> bool:
        return self.left is None and self.chunk is None

    @property
    def _is_open_right(self) -> bool:
        return self.right is None and self.chunk is None

    def _first(self, row: Expr) -> Expr:
        limits = []
        if self.left is not None:
            limits.append(row + self.offset - self.left)
        if self.chunk is not None:
            limits.append(self._first_in_chunk(row))
        return maximum(*limits)

    def _last(self, row: Expr) -> Expr:
        limits = []
        if self.right is not None:
            limits.append(row + self.offset + self.right)
        if self.chunk is not None:
            limits.append(self._first_in_chunk(row) + self.chunk - 1)
        return minimum(*limits)

    def _first_in_chunk(self, row: Expr) -> Expr:
        diagonal = row + self.offset
        return diagonal - (diagonal - self.chunk_start) % self.chunk  # `%`, since this may be negative


@dataclass(frozen=True)
class BooleanTile(Mask):
    """A `Mask` that is read from memory.

    Args:
        tile: A `Tile`. The mask keeps where it holds True or a non-zero value, and nothing beyond its edge.

    Example:
        scores.scale_and_mask(mask=BooleanTile(Tile(flags)))
    """

    tile: Tile

    def keeps(self, row: Expr, column: Expr) -> Expr:
        flag = T.cast(self.tile.buffer[self.tile.index(row, column)], "bool")
        return T.if_then_else(self.tile.contains(row, column), flag, False)


@dataclass(frozen=True)
class Predicate(Mask):
    """A `Mask` that is any function of the position. It skips no tile, so combine it with a `Band` that does.

    Args:
        function: A function `(row, column) -> True to keep`.

    Example:
        >>> from fused_softmax.blocks import Predicate
        >>> same_chunk = Predicate(lambda row, column: row // 4 == column // 4)
        >>> [column for column in range(12) if same_chunk.keeps(5, column)]
        [4, 5, 6, 7]
    """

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


def keeps_in_tile(mask: Mask | None, origin: tuple[Expr, Expr]) -> Keeps:
    """Returns a mask's test in the coordinates of a tile whose corner is at `origin`."""
    require_pair("origin", origin)
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask must be a Mask, such as Bounds(rows, cols), not {type(mask).__name__}")
    return lambda row, column: mask is None or mask.keeps(origin[0] + row, origin[1] + column)
