"""The task of a GPU's backward programs: a tile of keys, and the tiles of queries that see it."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from attention.cuda.accumulators import Accumulator
from attention.operands.gradients import Worker
from attention.operands.scoring import Place, Scoring
from attention.operands.sequences import RowSet
from attention.operands.visits import Visits
from attention.specs import CudaSpec
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.blocks.scores import MINUS_INFINITY
from fused_softmax.blocks.states import States
from fused_softmax.runtime.tracing import Buffer, Expr, settled


class KeyTile:
    """It takes `steps`: one for each tile of queries, of each head of the group in turn."""

    def __init__(self, spec: CudaSpec, worker: Worker, scoring: Scoring, kv_head: Expr, keys: Span) -> None:
        self.spec, self.scoring, self.keys = spec, scoring, keys
        self.rows = scoring.keys.rows(keys, kv_head)
        self.dq_copy = remainder(worker.split, scoring.args.dq_sums.shape[0])
        tiles = scoring.queries_that_see(keys).tiles(spec.queries)
        self._first, self._per_head = settled(tiles.start), settled(tiles.stop - tiles.start)
        self._first_head = kv_head * worker.group
        self._visits = Visits.of(scoring.args, scoring.batch, kv_head, quotient(keys.start, spec.keys))
        self.steps = self._visits.count if self._visits else settled(self._per_head * worker.group)

    def queries(self, step: Expr) -> tuple[Expr, Span]:
        """With their head."""
        step, size = self._visits.tile(step) if self._visits else step, self.spec.queries
        start = settled((self._first + remainder(step, self._per_head)) * size)
        return settled(self._first_head + quotient(step, self._per_head)), Span(start, start + size)

    def query_rows(self, step: Expr) -> RowSet:
        head, queries = self.queries(step)
        return self.scoring.queries.rows(queries, head)

    def place(self, head: Expr, queries: Span, position: tuple[Expr, Expr]) -> Place:
        """Tiles of scores are transposed: keys by queries."""
        return Place(head, queries.start + position[1], self.keys.start + position[0])

    @T.inline
    def mask(self, products: Accumulator, step: Expr, head: Expr, queries: Span) -> None:
        """Only a tile on a boundary pays for the band."""
        scoring = self.scoring
        if scoring.asks_mask_mod(self._visits, step):
            for r in T.unroll(products.layout.registers):
                products[r] = scoring.through_mask_mod(products[r], self.place(head, queries, products.position(r)))
        if not scoring.mask.keeps_all(queries, Span(self.keys.start, self.keys.start + self.spec.keys)):
            seen_by = T.meta_var(self._seen_by(products, queries))
            for r in T.unroll(products.layout.registers):
                first, stop = T.meta_var(seen_by[products.layout.slot(r)])
                column = T.meta_var(products.layout.position(0, r)[1])
                products[r] = T.Select(T.bitwise_and(first <= column, column < stop), products[r], MINUS_INFINITY)

    def _seen_by(self, products: Accumulator, queries: Span) -> States:
        """For each of a thread's keys, the span of queries, counted from the thread's first."""
        spans, origin = States.like((queries.start,) * 2, products.slots), queries.start + products.position(0)[1]
        with products.each_slot() as slot:
            key = self.keys.start + products.row(slot)
            span = self.scoring.queries_that_see(Span(key, key + 1))
            spans[slot] = span.start - origin, T.Select(key < self.keys.stop, span.stop - origin, 0)
        return spans


@contextmanager
def each_key_tile(spec: CudaSpec, worker: Worker) -> Iterator[KeyTile]:
    with T.serial(worker.units) as unit:
        scoring, kv_head = worker.unit(unit)
        with T.serial(worker.turns(scoring.keys.length, spec.keys)) as turn:
            yield KeyTile(spec, worker, scoring, kv_head, worker.tile(turn, scoring.keys.length, spec.keys))


@T.macro
def add_atomically(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.atomic_add(tensor[index], value)
