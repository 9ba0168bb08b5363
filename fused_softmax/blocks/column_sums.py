"""The sums down the columns of a tile in registers.

The lanes that share a column are as many threads apart as a row has lanes. With 2 lanes per row:

    0 0 1 1     lanes 0, 2 and 4 add up the first two columns, and lane 0 writes them;
    2 2 3 3     lanes 1, 3 and 5 the others
    4 4 5 5
"""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.masks import Keeps
from fused_softmax.blocks.reducers import Sum
from fused_softmax.blocks.register_tile import RegisterTile
from fused_softmax.blocks.row_values import exact_dtype
from fused_softmax.blocks.states import States, choose
from fused_softmax.blocks.tile import ColumnVector, Tile, require_atomic_target, require_tile
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Expr, when


class ColumnSums:
    """The sum of each column of a fragment, as `Fragment.column_sum` returns it.

    Members:
        store, atomic_add

    Example:
        p.column_sum(real, corner).atomic_add(Tile.row_vector(load))
    """

    def __init__(self, source: RegisterTile, keeps: Keeps, lanes: int) -> None:
        """Each run of `lanes` threads adds up the rows that it holds."""
        layout = source.layout
        self._source = source
        self._is_whole = lanes * layout.rows_per_lane // layout.lanes_per_row == source.shape[0]
        self._writes = source.lane % lanes < layout.lanes_per_row
        reducer = Sum(exact_dtype(source.dtype))
        self._sums = States.filled(reducer.identity, layout.cols // layout.lanes_per_row)
        with source.each_slot() as slot, T.unroll(self._sums.slots) as rank:
            register = layout.register(slot, rank)
            value = T.cast(source[register], reducer.dtype)
            term = choose(keeps(*source.position(register)), (value,), reducer.identity)  # hides a NaN too
            self._sums[rank] = reducer.combine(self._sums[rank], term)
        sharing = lanes // layout.lanes_per_row
        if Trace.current() and sharing > 1 and lanes > WARP:
            require_whole_block("a reduction across warps")
        all_reduce(self._sums, reducer.combine, sharing, stride=layout.lanes_per_row)

    def store(self, tile: Tile) -> None:
        """Stores the sums to the first row of `tile`, within its edges, and converts the dtype.

        Raises:
            ValueError: `tile` is a column vector, or the fragment is a Hopper `Accumulator`.

        Example:
            scores.column_sum().store(Tile(totals, (1, 0)))
        """
        if not self._is_whole:
            raise ValueError(
                "each warp of an Accumulator sums only its own rows, so there is no total to store: "
                "atomic_add the sums to zeros"
            )
        with self._each_sum(tile) as (index, total):
            T.buffer_store(tile.buffer, T.cast(total, tile.buffer.dtype), list(index))

    def atomic_add(self, tile: Tile) -> None:
        """Adds the sums to the first row of `tile` by atomic additions, within its edges.

        Raises:
            ValueError: `tile` is a column vector, is not float32, or is not in global memory.
        """
        require_atomic_target(tile)
        with self._each_sum(tile) as (index, total):
            T.evaluate(T.atomic_add(tile.buffer[index], T.cast(total, "float32")))

    @contextmanager
    def _each_sum(self, tile: Tile) -> Iterator[tuple[tuple[Expr, ...], Expr]]:
        """A loop over the sums that the calling thread writes: each one's index in the buffer, and value."""
        require_tile(tile)
        if isinstance(tile, ColumnVector):
            raise ValueError("tile has one element for all columns: use Tile.row_vector for column sums")
        source = self._source
        with when(self._writes), T.unroll(self._sums.slots) as rank:
            _, column = source.position(source.layout.register(0, rank))
            with when(tile.contains(0, column)):
                yield tile.index(0, column), self._sums[rank][0]
