"""Lists the columns of each row's `count` largest values, in ascending order, on every back end.

The values must be finite. Among equal ones, the lower column wins. A thread or a block has a row to itself:

1. `KthLargest` finds the threshold, which is the least value that is listed.
2. The row is cut into a share for each group of `voters`. Each counts its values above and at the threshold.
3. A scan of the counts tells each group where its columns go, and how many ties came before it.
4. Each group goes through its share again, and writes its columns.
"""

from collections.abc import Iterator

import tilelang.language as T

from fused_softmax.blocks.reducers import Sum
from fused_softmax.blocks.scalars import any_of, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.blocks.selection import Candidates, KthLargest, Range
from fused_softmax.blocks.states import States
from fused_softmax.rows.kernels.common.reductions import reduce_rows, run_round
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.descriptors import RESULT, X
from fused_softmax.rows.operations.top_columns import COUNT, LENGTH, NO_COLUMN
from fused_softmax.runtime.language.tracing import Expr, assign, settled, variable, when

_LOADS_IN_FLIGHT = 8  # per thread. With one, a warp would wait for memory in every step


def top_columns(tile: RowTile) -> None:
    length = settled(T.cast(tile.read(LENGTH, 0), "int32"))
    count = settled(T.cast(tile.scalar(COUNT), "int32"))
    with when(length > count):
        _list_largest(tile, length, count)
    with when(length <= count), T.serial(tiles_in(count, tile.lanes)) as step:
        place = settled(step * tile.lanes + tile.place)
        with when(place < count):
            _write(tile, place, T.Select(place < length, place, NO_COLUMN))


def _list_largest(tile: RowTile, length: Expr, count: Expr) -> None:
    threshold = _kth_largest(tile, length, count)
    sums = Sum("int32", terms=2)  # of the values above the threshold, and of the ties with it
    counts = States.filled(sums.identity, 1)
    for _, is_above, is_tie in _each_in_share(tile, length, threshold):
        counts[0] = sums.combine(counts[0], (T.cast(is_above, "int32"), T.cast(is_tie, "int32")))
    all_above, _ = tile.scan_groups(sums, counts)
    listed_ties = settled(count - all_above)

    above_so_far, ties_so_far = map(variable, counts[0])
    for column, is_above, is_tie in _each_in_share(tile, length, threshold):
        above = tile.vote(is_above)
        ties = tile.vote(is_tie)
        earlier_ties = settled(ties_so_far + ties.before)
        with when(any_of(is_above, T.bitwise_and(is_tie, earlier_ties < listed_ties))):
            _write(tile, above_so_far + above.before + minimum(earlier_ties, listed_ties), column)
        assign(above_so_far, above_so_far + above.total)
        assign(ties_so_far, ties_so_far + ties.total)


def _kth_largest(tile: RowTile, length: Expr, k: Expr) -> Expr:
    with tile.only_columns(T.int64(0), T.cast(length, "int64")):
        least, greatest = map(settled, reduce_rows(tile, Range(tile.accumulator))[0])
        search = KthLargest(Candidates(lambda element: element[X.name], least, greatest), k)
        with search.rounds():
            run_round(tile, search)
    return search.result


def _each_in_share(tile: RowTile, length: Expr, threshold: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A loop over this thread's columns: each one, whether it is above the threshold, and whether it ties."""
    step_cols = tile.voters * _LOADS_IN_FLIGHT
    share = settled(tiles_in(length, tile.lanes * _LOADS_IN_FLIGHT) * step_cols)
    start = settled(quotient(tile.place, tile.voters) * share)
    values = T.alloc_local((_LOADS_IN_FLIGHT,), tile.accumulator)
    with T.serial(tiles_in(minimum(maximum(length - start, 0), share), step_cols)) as step:
        first = settled(start + step * step_cols + remainder(tile.place, tile.voters))
        with T.unroll(_LOADS_IN_FLIGHT) as i:
            T.buffer_store(values, tile.read(X, 0, minimum(first + i * tile.voters, length - 1)), [i])
        with T.unroll(_LOADS_IN_FLIGHT) as i:
            column = first + i * tile.voters
            is_above = settled(T.bitwise_and(column < length, values[i] > threshold))
            is_tie = settled(T.bitwise_and(column < length, values[i] == threshold))
            yield column, is_above, is_tie


def _write(tile: RowTile, place: Expr, column: Expr) -> None:
    operands = tile.operands
    T.buffer_store(
        operands.buffer(RESULT.name), column, [operands.offset(RESULT.name, tile.first_row, place)]
    )
