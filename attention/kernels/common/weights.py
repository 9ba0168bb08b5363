"""The weights kernel, on any back end: it recomputes P tile by tile, and stores it or sums it.

A task is a `Worker` with one query head of a sequence, and every `splits`th tile of its queries. A tile
makes two passes over the keys that it sees:

    first   the online softmax finds each query's max and sum. The backward has saved them, and skips this
    second  P is exact at once, and the `Goal` says what becomes of it

A worker adds to its own split's copy of the keys' masses, in a fixed order, so they are repeatable.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import tilelang.language as T

from attention.kernels.common.gradients import Worker
from attention.kernels.common.query_tiles import QueryTile, run_of_queries
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.sequences import Index, RowSet
from attention.kernels.specs import Goal
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.scalars import maximum, minimum
from fused_softmax.blocks.scores import Scores, scaled_exp
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled


class Step(NamedTuple):
    """One iteration of a pass: S at `keys`. `tile` may read masks in a way that is valid only for those."""

    tile: QueryTile
    scores: Any  # the back end's kind of `Scores`
    keys: Span


class Element(NamedTuple):
    """One of the calling thread's elements of a tile. `assign` can replace its value."""

    value: Expr
    slot: Expr
    column: Expr


def scoring_of(worker: Worker) -> Scoring:
    return Scoring.of(worker.args, worker.variant, settled(worker.first_batch))


@contextmanager
def each_query_tile(worker: Worker, scoring: Scoring, size: int) -> Iterator[QueryTile]:
    head = settled(worker.first_head)
    kv_head = settled(scoring.kv_head(head))
    length = scoring.queries.length
    with T.serial(worker.tile_count(length, size)) as iteration:
        yield run_of_queries(scoring, head, kv_head, worker.tile(iteration, length, size), 0)


class Passes(ABC):
    """The passes of one tile of queries. `rows` is any tile of scores that has those rows."""

    def __init__(self, tile: QueryTile, rows: Scores, split: Expr) -> None:
        self.tile = tile
        self.rows = rows
        self.split = split
        self.args = tile.scoring.args

    @abstractmethod
    def each_step(self) -> AbstractContextManager[Step]:
        """A loop over the keys that the tile sees, which computes S."""

    @abstractmethod
    def each_element(self, scores: Any) -> AbstractContextManager[Element]:
        """A loop over the calling thread's elements."""

    @abstractmethod
    def store(self, step: Step) -> None:
        """Stores a step's tile to `weight_rows`."""

    @abstractmethod
    def add_column_sums(self, step: Step) -> None:
        """Adds the sum over a step's queries to each key's element at `mass_index`."""

    @abstractmethod
    def check_indices(self, state: OnlineSoftmax) -> None:
        """Makes the totals NaN if an index is bad, unless the plan would have raised for that."""

    def run(self, goal: Goal) -> None:
        if goal is Goal.DELTA:
            self._sum_delta(self._saved(self.args.shift), self._saved(self.args.normaliser))
            return
        state = OnlineSoftmax(self.rows, self.tile.scoring.softmax_scale)
        with self.each_step() as step:
            state.update(step.scores)
        self.check_indices(state)
        totals = self.tile.finish(state, self.rows)
        self.tile.store_lse(self.rows, state, totals)
        if goal is Goal.STATISTICS:
            self._sum_statistics(state.shift, totals.normaliser, totals.log_sum)
            return
        with self._each_tile_of_weights(state.shift, totals.normaliser) as step:
            self.store(step)

    @property
    def weight_rows(self) -> RowSet:
        """The tile's rows of `weights`. On a GPU, a packed sequence may be too long for that tensor."""
        tile = self.tile
        count = minimum(tile.count, self.args.weights.shape[2] - tile.positions.start)
        return RowSet(lambda i: (tile.scoring.batch, tile.head(i), tile.position(i)), count)

    def mass_index(self, key: Expr) -> Index:
        slot, row = self.tile.scoring.keys.locate(key)
        return self.split, slot, self.tile.head(0), row

    @contextmanager
    def _each_tile_of_weights(self, shift: Buffer, normaliser: Buffer) -> Iterator[Step]:
        """A pass whose tiles hold P, after any dropout."""
        scoring = self.tile.scoring
        factors = self.rows.row_values()
        with self.rows.each_slot() as slot:
            assign(factors[slot], normaliser[slot] * scoring.dropout_scale)
        with self.each_step() as step:
            step.scores.exp_diff(shift, scoring.softmax_scale)
            step.scores.scale_rows(factors)
            step.tile.apply_dropout(step.scores, step.keys)
            yield step

    def _sum_statistics(self, shift: Buffer, normaliser: Buffer, log_sum: Buffer) -> None:
        """The entropy is the sum of P * -log(P), whose terms never cancel."""
        scale = self.tile.scoring.softmax_scale
        entropy = self.rows.row_values(0.0)
        with self.each_step() as step:
            with self._summing(step, entropy) as ((score, slot, _), sums):
                difference = settled(score - shift[slot])
                probability = settled(scaled_exp(difference, scale) * normaliser[slot])
                surprise = log_sum[slot] - difference * scale
                assign(sums[slot], sums[slot] + T.Select(probability == 0, 0.0, probability * surprise))
                assign(score, probability)
            self.add_column_sums(step)
        self._store_sums(self.args.entropy, entropy)

    def _sum_delta(self, shift: Buffer, normaliser: Buffer) -> None:
        dlse = self.rows.row_values(0.0)
        with (
            self._each_tile_of_weights(shift, normaliser) as step,
            self._summing(step, dlse) as ((weight, slot, column), sums),
        ):
            at = step.tile.score_index(self.rows.row(slot), step.keys.start + column)
            assign(sums[slot], sums[slot] - weight * step.tile.scoring.dweight(at, weight))
        self._store_sums(self.args.dlse, dlse)

    @contextmanager
    def _summing(self, step: Step, totals: Buffer) -> Iterator[tuple[Element, Buffer]]:
        """A loop over elements, with row values to add to. Summing step by step keeps long rows accurate."""
        sums = self.rows.row_values(0.0)
        with self.each_element(step.scores) as element:
            yield element, sums
        with self.rows.each_slot() as slot:
            assign(totals[slot], totals[slot] + sums[slot])

    def _store_sums(self, tensor: Buffer, shares: Buffer) -> None:
        self.rows.sum_shares(shares)
        self.tile.store_per_query(tensor, self.rows, shares)

    def _saved(self, tensor: Buffer) -> Buffer:
        """Loads row values that the forward has stored. A row past the last query gets that query's."""
        values = self.rows.row_values()
        with self.rows.each_slot() as slot:
            last = maximum(self.tile.count - 1, 0)
            assign(values[slot], tensor[self.tile.lse_index(minimum(self.rows.row(slot), last))])
        return values
