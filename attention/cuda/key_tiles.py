"""The task of a GPU's backward programs: a tile of keys, and the tiles of queries that see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Step:
    number: Expr
    head: Expr
    queries: Span

    def place(self, keys: Span, position: tuple[Expr, Expr]) -> Place:
        """Tiles of scores are transposed: keys by queries."""
        return Place(self.head, self.queries.start + position[1], keys.start + position[0])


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

    def step(self, number: Expr) -> Step:
        place = self._visits.tile(number) if self._visits else number
        head, tile = quotient(place, self._per_head), remainder(place, self._per_head)
        return self._step(number, self._first_head + head, self._first + tile)

    def after(self, step: Step) -> Step:
        """Without a division, for whose reciprocal there is no register."""
        if self._visits:
            return self.step(step.number + 1)
        tile = quotient(step.queries.stop, self.spec.queries)
        wraps = tile == self._first + self._per_head
        return self._step(
            step.number + 1, step.head + T.Cast("int32", wraps), T.Select(wraps, self._first, tile)
        )

    @contextmanager
    def each_step(self) -> Iterator[Step]:
        head, start = settled(self._first_head), settled(self._first * self.spec.queries)
        with T.unroll(self.steps, unroll_factor=1) as number:  # nvcc would unroll a helper's loop, and spill
            if self._visits:
                yield self.step(number)
                return
            step = Step(number, head, Span(start, start + self.spec.queries))
            yield step
            following = self.after(step)
            T.buffer_store(head.buffer, following.head, [0])
            T.buffer_store(start.buffer, following.queries.start, [0])

    def query_rows(self, step: Step) -> RowSet:
        return self.scoring.queries.rows(step.queries, step.head)

    @T.inline
    def mask(self, products: Accumulator, step: Step) -> None:
        """Only a tile on a boundary pays for the band."""
        scoring = self.scoring
        if scoring.asks_mask_mod(self._visits, step.number):
            for r in T.unroll(products.layout.registers):
                products[r] = scoring.through_mask_mod(
                    products[r], step.place(self.keys, products.position(r))
                )
        if not scoring.mask.keeps_all(step.queries, Span(self.keys.start, self.keys.start + self.spec.keys)):
            seen_by = T.meta_var(self._seen_by(products, step.queries))
            for r in T.unroll(products.layout.registers):
                first, stop = T.meta_var(seen_by[products.layout.slot(r)])
                column = T.meta_var(products.layout.position(0, r)[1])
                products[r] = T.Select(
                    T.bitwise_and(first <= column, column < stop), products[r], MINUS_INFINITY
                )

    def _step(self, number: Expr, head: Expr, tile: Expr) -> Step:
        start = settled(tile * self.spec.queries)
        return Step(number, settled(head), Span(start, start + self.spec.queries))

    def _seen_by(self, products: Accumulator, queries: Span) -> States:
        """For each of a thread's keys, the span of queries, counted from the thread's first."""
        spans, origin = (
            States.like((queries.start,) * 2, products.slots),
            queries.start + products.position(0)[1],
        )
        with products.each_slot() as slot:
            key = self.keys.start + products.row(slot)
            span = self.scoring.queries_that_see(Span(key, key + 1))
            spans[slot] = span.start - origin, T.Select(key < self.keys.stop, span.stop - origin, 0)
        return spans


@contextmanager
def each_key_tile(spec: CudaSpec, worker: Worker) -> Iterator[KeyTile]:
    with T.serial(worker.units) as unit:
        length = worker.unit(unit)[0].keys.length
        with T.serial(worker.turns(length, spec.keys)) as turn:
            scoring, kv_head = (worker if spec.tma else _afresh(worker)).unit(unit)
            yield KeyTile(spec, worker, scoring, kv_head, worker.tile(turn, length, spec.keys))


def _afresh(worker: Worker) -> Worker:
    """nvcc cannot lift a shuffle out of a loop. It would otherwise keep every tensor's address, and spill."""
    batch, head = (settled(T.shfl_sync(first, 0)) for first in (worker.first_batch, worker.first_head))
    return replace(worker, first_batch=batch, first_head=head)


@T.macro
def add_atomically(tensor: Buffer, index: tuple[Expr, ...], value: Expr) -> None:
    T.atomic_add(tensor[index], value)
