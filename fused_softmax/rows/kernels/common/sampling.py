"""Draws a token from each row of logits, on every back end. A thread, a warp or a block has a row to itself.

Every filter keeps the logits from some threshold up, so nothing is sorted or written:

1. One pass finds the row's least and greatest logit.
2. Top-k's threshold is the k-th largest logit.
3. Top-p's is a quantile of the logits that top-k keeps, weighted by their exponentials.
4. Min-p's is at a known distance from the greatest.
5. The token is a quantile of the kept *columns*, with the same weights: the inverse of their distribution
   function at the row's uniform number. Its search reads only the columns in its bracket, 1.14 rows in all.
"""

import math

import tilelang.language as T
from tvm import tirx

from fused_softmax.blocks.reducers import Element
from fused_softmax.blocks.scalars import all_of, clamp
from fused_softmax.blocks.scores import scaled_exp
from fused_softmax.blocks.selection import Candidates, KthLargest, Range, Selection, TopQuantile
from fused_softmax.rows.kernels.common.reductions import reduce_rows, run_round
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.sampling import (
    MIN_P,
    NO_TOKEN,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    UNIFORM,
    Control,
)
from fused_softmax.runtime.language.tracing import Expr, assign, settled, variable, when

# Temperatures are kept between the inverse of this and this. Then the scale of the exponent neither
# overflows nor is flushed to 0, which would make NaN of a logit's distance of 0 or -inf from the greatest.
_MAX_TEMPERATURE = {"float32": 1e37, "float64": 1e307}


def sample(tile: RowTile) -> None:
    _sample(tile, without_distribution=0)


def sample_or_no_token(tile: RowTile) -> None:
    _sample(tile, without_distribution=NO_TOKEN)


def _sample(tile: RowTile, without_distribution: int) -> None:
    """Writes the row's token, or `without_distribution` if it has a NaN or +inf, or only -inf."""
    least, greatest = map(settled, reduce_rows(tile, Range(tile.accumulator))[0])
    token = variable(T.int64(without_distribution))
    with when(all_of(least <= greatest, greatest < _constant(tile, math.inf))):
        row = _FilteredRow(tile, least, greatest)
        row.keep_top_k(_read(tile, TOP_K))
        row.keep_top_p(_read(tile, TOP_P))
        assign(token, row.draw(_read(tile, MIN_P)))
    tile.store_rows(lambda _: (token,))


class _FilteredRow:
    """A row of logits with a finite maximum, of which the filters so far keep those from a threshold up.

    A filter that is off, or has an invalid number, searches between equal bounds, which takes no pass.
    """

    def __init__(self, tile: RowTile, least: Expr, greatest: Expr) -> None:
        self._tile = tile
        self._greatest = greatest
        temperature = _read(tile, TEMPERATURE)
        self._is_random = settled(temperature > 0)
        limit = _MAX_TEMPERATURE[tile.accumulator]
        limited = clamp(temperature, _constant(tile, 1 / limit), _constant(tile, limit))
        self._temperature = settled(T.Select(self._is_random, limited, _constant(tile, 1)))
        self._scale = settled(1 / self._temperature)
        self._threshold = settled(T.Select(self._is_random, least, greatest))

    def keep_top_k(self, k: Expr) -> None:
        is_on = all_of(k > 0, k < T.cast(self._tile.args.cols, k.dtype))
        self._raise_threshold(KthLargest(self._kept_logits(is_on), k))

    def keep_top_p(self, p: Expr) -> None:
        share = T.max(p, _constant(self._tile, 0))
        self._raise_threshold(TopQuantile(self._kept_logits(p < 1), share, self._weight))

    def draw(self, min_p: Expr) -> Expr:
        """Returns the token. At temperature 0 it is the first that is kept."""
        tile = self._tile
        log_min_p = T.log(T.min(min_p, _constant(tile, 1)))
        # As a distance from the greatest logit: a sum with that could round away.
        min_distance = settled(T.Select(min_p > 0, log_min_p * self._temperature, _constant(tile, -math.inf)))

        def is_kept(element: Element) -> Expr:
            return T.bitwise_and(self._is_kept(element), element[X.name] - self._greatest >= min_distance)

        def negated_column(element: Element) -> Expr:
            """A search counts from the top down, and the distribution function from the left."""
            return T.cast(-tile.start, tile.accumulator) - T.cast(element.column, tile.accumulator)

        negated_last = T.cast(1 - tile.args.cols, tile.accumulator)
        columns = Candidates(negated_column, negated_last, _constant(tile, 0), is_kept)
        search = TopQuantile(columns, self._uniform(), self._weight)
        with search.rounds():
            last, first = (T.cast(-bound, "int64") for bound in search.bounds)
            with tile.only_columns(settled(first), settled(last + 1)):
                run_round(tile, search)
        return T.cast(-search.result, "int64")

    def _uniform(self) -> Expr:
        """It is read as the float64 that it is: 24 bits would be coarse beside a large vocabulary's tail."""
        operands = self._tile.operands
        uniform = operands.buffer(UNIFORM.name)[operands.offset(UNIFORM.name, self._tile.first_row)]
        return T.Select(self._is_random, uniform, tirx.const(0, uniform.dtype))

    def _kept_logits(self, is_on: Expr) -> Candidates:
        greatest = T.Select(is_on, self._greatest, self._threshold)
        return Candidates(lambda element: element[X.name], self._threshold, greatest, self._is_kept)

    def _raise_threshold(self, search: Selection) -> None:
        with search.rounds():
            run_round(self._tile, search)
        assign(self._threshold, search.result)

    def _is_kept(self, element: Element) -> Expr:
        return element[X.name] >= self._threshold

    def _weight(self, element: Element) -> Expr:
        return scaled_exp(element[X.name] - self._greatest, self._scale)


def _read(tile: RowTile, control: Control) -> Expr:
    value = tile.read(control.per_row, 0) if tile.task.has(control.per_row) else tile.scalar(control.number)
    return settled(value)


def _constant(tile: RowTile, value: float) -> Expr:
    return tirx.const(value, tile.accumulator)
