"""A two-dimensional window onto a buffer in global or shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import tilelang.language as T

from fused_softmax.blocks.scalars import all_of, minimum, require_pair
from fused_softmax.runtime.language.inline_ptx import global_address
from fused_softmax.runtime.language.kernel import Trace
from fused_softmax.runtime.language.tracing import Buffer, Expr, constant

RowIndex = Callable[[Expr], tuple[Expr, ...]]  # a tile's row -> its index in a buffer, less the last axis
_MAX_INT32 = 2**31 - 1


def require_index(name: str, index: tuple[Expr, ...], buffer: Buffer, *, less_last: bool = False) -> None:
    """Refuses an index that lacks an entry for each dimension of `buffer`, or for each but the last."""
    wanted = len(buffer.shape) - 1 if less_last else len(buffer.shape)
    if not isinstance(index, Sequence) or len(index) != wanted:
        raise ValueError(
            f"{name} is {index}, but {buffer.name} has shape {tuple(buffer.shape)}: give a tuple of "
            f"{wanted}, with an index for each dimension{' but the last' if less_last else ''}"
        )


def _as_int32(count: Expr) -> Expr:
    """32-bit comparisons are half the work, also where the buffer is longer than that."""
    if count.dtype == "int32":  # TileLang would add a constant origin to the limit, and overflow
        return count
    return T.cast(minimum(count, _MAX_INT32), "int32")


@dataclass(frozen=True)
class Tile:
    """A two-dimensional window onto a buffer of any rank and strides.

    Loads and stores stop at the window's lower and right edges.

    Args:
        buffer: A tensor parameter of the kernel, or a buffer in shared memory.
        origin: The index of the window's corner, with an entry per dimension. None is the buffer's corner.
        axes: The buffer's dimensions along which the rows and the columns are counted.
        shape: The (rows, columns) that exist, which must lie inside the buffer. None ends the window where
            the buffer does.
        vector: How many elements a fragment may move in one instruction. The copies of shared tiles and
            pipelines always move 16 bytes. Either way, the columns must be adjacent, and the tensor's
            address, its other strides, the first column and the number of columns must be multiples of the
            vector. That is checked, except for a first column or a `shape` that is computed at run time.

    Raises:
        ValueError: `origin`, `axes` or `shape` does not fit the buffer's rank.

    Members:
        gathered, row_vector, column_vector

    Example:
        k_tile.start_load(Tile(k, (step * TILE, 0)))
        ...
        o.store(Tile(out, (top, 0), vector=2))
    """

    buffer: Buffer
    origin: tuple[Expr, ...] | None = None
    axes: tuple[int, int] = (-2, -1)
    shape: tuple[Expr, Expr] | None = None
    vector: int = 1

    def __post_init__(self) -> None:
        rank = len(self.buffer.shape)
        if self.origin is not None:
            require_index("origin", self.origin, self.buffer)
        if len(self.axes) != 2 or not all(-rank <= axis < rank for axis in self.axes):
            raise ValueError(
                f"axes must be two of the buffer's {rank} dimensions, not {self.axes}: for a single "
                "dimension, use Tile.row_vector or Tile.column_vector"
            )
        if self.shape is not None:
            require_pair("shape", self.shape)

    @staticmethod
    def gathered(
        buffer: Buffer, row_index: RowIndex, rows: Expr, vector: int = 1, *, first_row: Expr = None
    ) -> "Tile":
        """Returns a tile whose rows lie anywhere in a buffer, as paged keys do.

        Args:
            buffer: A tensor, whose last axis holds the columns.
            row_index: A function from row `i` to its index, so that the row is `buffer[*row_index(i), :]`. It
                may also get an `i` outside the rows, so clamp any look-up in it.
            rows: How many rows exist.
            vector: As in `Tile`.
            first_row: If given, earlier rows are treated like those past the end: neither read nor written.

        Example:
            scores.load(Tile.gathered(x, lambda row: (order[T.min(row, 7)],), rows=8))
        """
        shape = rows, buffer.shape[-1]
        return GatheredTile(buffer, shape=shape, vector=vector, row_index=row_index, first_row=first_row)

    @staticmethod
    def row_vector(buffer: Buffer, origin: tuple[Expr, ...] | None = None, vector: int = 1) -> "Tile":
        """Returns a tile whose every row is the same vector: one value per column, such as a bias.

        A fragment or a `BooleanTile` can read it, and only `ColumnSums` can write it. It has no last row.

        Args:
            buffer: A tensor of any rank, whose last axis holds the vector.
            origin: The index of column 0's value, with an entry per dimension. None is the buffer's corner.
            vector: As in `Tile`.

        Example:
            biases.load(Tile.row_vector(bias))
        """
        return RowVector(buffer, origin, axes=(-1, -1), vector=vector)

    @staticmethod
    def column_vector(buffer: Buffer, origin: tuple[Expr, ...] | None = None) -> "Tile":
        """Returns a tile whose every column is the same vector: one value per row.

        A fragment or a `BooleanTile` can read it, and nothing can write it. It has no last column.

        Args:
            buffer: A tensor of any rank, whose last axis holds the vector.
            origin: The index of row 0's value, with an entry per dimension. None is the buffer's corner.

        Example:
            scores.scale_and_mask(mask=BooleanTile(Tile.column_vector(is_token)))
        """
        return ColumnVector(buffer, origin, axes=(-1, -1))

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        """Returns the index in the buffer of the tile's element at `row` and `column`."""
        index = list(self.origin or [0] * len(self.buffer.shape))
        index[self.axes[0]] += row
        index[self.axes[1]] += column
        return tuple(index)

    def in_row(self, row: Expr) -> Callable[[Expr], tuple[Expr, ...]]:
        """Returns `index` for one row, as a function of the column. A gathered tile looks the row up once."""
        return partial(self.index, row)

    def row_address(self, row: Expr) -> Expr:
        """The byte address of a row's first element, in global memory."""
        return global_address(self.buffer, *self.index(row, 0))

    @property
    def extent(self) -> tuple[Expr, Expr]:
        """How many rows and columns exist."""
        if self.shape:
            return self.shape
        corner = self.index(0, 0)
        rows, cols = (_as_int32(self.buffer.shape[axis] - corner[axis]) for axis in self.axes)
        return rows, cols

    def has_row(self, row: Expr) -> Expr:
        return row < self.extent[0]

    def contains(self, row: Expr, column: Expr) -> Expr:
        return all_of(self.has_row(row), column < self.extent[1])

    def require_vectors(self, width: int) -> None:
        """Declares that the tile moves in aligned vectors. What is not known yet, `launch` will check."""
        buffer = self.buffer
        trace = Trace.current()
        if trace is None or width == 1 or buffer.scope() != "global":
            return
        axis = self.axes[1] % len(buffer.shape)
        strides = list(buffer.strides)
        if constant(strides.pop(axis)) != 1:
            raise ValueError(
                f"the columns of a tile of {buffer.name} must be adjacent, to move {width} at a time: "
                "make axes[1] an axis whose stride is declared as 1"
            )
        columns = self.shape[1] if self.shape else buffer.shape[axis]
        sizes = [("first column", self.origin[axis] if self.origin else 0), ("number of columns", columns)]
        sizes += [("stride", stride) for stride in strides]
        for subject, size in sizes:
            if constant(size % width):
                raise ValueError(
                    f"the {subject} of a tile of {buffer.name} must be a multiple of {width}, to move "
                    f"that many elements at a time, not {size}"
                )
        trace.vectors.append((buffer, axis, width, buffer.shape[axis].same_as(columns)))
        for stride in strides:  # otherwise, run-time strides make every access scalar
            if constant(stride % width) is None:
                T.evaluate(T.assume(stride % width == 0))


@dataclass(frozen=True)
class GatheredTile(Tile):
    """What `Tile.gathered` returns."""

    row_index: RowIndex = field(kw_only=True)
    first_row: Expr = field(kw_only=True)
    first_column: int = field(kw_only=True, default=0)

    def from_column(self, column: int) -> "GatheredTile":
        """Returns the part of the tile from that column on."""
        rows, cols = self.extent
        return replace(self, shape=(rows, cols - column), first_column=self.first_column + column)

    def has_row(self, row: Expr) -> Expr:
        return all_of(self.first_row is None or row >= self.first_row, super().has_row(row))

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        return self.in_row(row)(column)

    def in_row(self, row: Expr) -> Callable[[Expr], tuple[Expr, ...]]:
        first = self.row_index(row)
        require_index("row_index's result", first, self.buffer, less_last=True)
        return lambda column: (*first, self.first_column + column)


class RowVector(Tile):
    """What `Tile.row_vector` returns."""

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        return super().index(0, column)

    def has_row(self, row: Expr) -> Expr:
        return True


class ColumnVector(Tile):
    """What `Tile.column_vector` returns."""

    def index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        return super().index(row, 0)

    def contains(self, row: Expr, column: Expr) -> Expr:
        return self.has_row(row)


def require_tile(tile: Tile) -> None:
    if not isinstance(tile, Tile):
        raise TypeError(f"tile must be a Tile, such as Tile(buffer, origin), not {type(tile).__name__}")


def require_atomic_target(tile: Tile) -> None:
    require_tile(tile)
    if tile.buffer.dtype != "float32" or tile.buffer.scope() != "global":
        raise ValueError("tile must be float32 and in global memory: sum in float32, and convert later")


def require_matrix(tile: Tile, name: str) -> None:
    """Refuses a broadcast vector, where each of the tile's elements needs a place of its own."""
    if isinstance(tile, RowVector | ColumnVector):
        raise ValueError(
            f"{name} is a broadcast vector, which only a fragment's load and a BooleanTile take: to write "
            "one, use column_sum or store_row_values"
        )
