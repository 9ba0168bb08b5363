"""The task of a GPU's backward programs: a tile of keys, and the tiles of queries that see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import tilelang.language as T

from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.gradients import Worker
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.common.sequences import RowSet
from attention.kernels.specs import CudaSpec, HopperSpec
from fused_softmax.blocks import Bounds, Fragment, Span
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.runtime.tracing import Expr, assign, rolled, settled, variable, when


@dataclass(frozen=True)
class Step:
    """One iteration of the backward's main loop: a tile of one head's queries."""

    number: Expr
    head: Expr
    queries: Span

    def place(self, keys: Span, position: tuple[Expr, ...]) -> ScoreIndex:
        """The score at a position in S, which is transposed: keys by queries."""
        return ScoreIndex(self.head, self.queries.start + position[1], keys.start + position[0])


class KeyTile:
    """A tile of keys and its `steps`: one for each tile of queries, of each query head that shares it."""

    def __init__(self, spec: CudaSpec, scoring: Scoring, kv_head: Expr, keys: Span) -> None:
        self.spec, self.scoring, self.kv_head, self.keys = spec, scoring, kv_head, keys
        self.rows = scoring.keys.rows(keys, kv_head)
        args, number = scoring.args, quotient(keys.start, spec.keys)
        self.dq_copy, group = (
            remainder(number, args.dq_sums.shape[0]),
            quotient(args.q.shape[2], args.k.shape[2]),
        )
        tiles = scoring.queries_that_see(keys).tiles(spec.queries)
        self._first, self._per_head = settled(tiles.start), settled(tiles.stop - tiles.start)
        self._first_head = kv_head * group
        self._block_list = BlockList.of(args, scoring.batch, kv_head, number)
        self._spans: list[Span] = []
        self.steps = self._block_list.count if self._block_list else settled(self._per_head * group)

    def step(self, number: Expr) -> Step:
        place = self._block_list.tile(number) if self._block_list else number
        head, tile = quotient(place, self._per_head), remainder(place, self._per_head)
        return self._step(number, self._first_head + head, self._first + tile)

    def after(self, step: Step) -> Step:
        """Advances without dividing: a division would cost a register and spill."""
        if self._block_list:
            return self.step(step.number + 1)
        tile = quotient(step.queries.stop, self.spec.queries)
        wraps = tile == self._first + self._per_head
        return self._step(
            step.number + 1, step.head + T.Cast("int32", wraps), T.Select(wraps, self._first, tile)
        )

    @contextmanager
    def each_step(self) -> Iterator[Step]:
        head, start = variable(self._first_head), variable(self._first * self.spec.queries)
        with rolled(self.steps) as number:
            if self._block_list:
                yield self.step(number)
                return
            step = Step(number, head, Span(start, start + self.spec.queries))
            yield step
            following = self.after(step)
            assign(head, following.head)
            assign(start, following.queries.start)

    def query_rows(self, step: Step) -> RowSet:
        return self.scoring.queries.rows(step.queries, step.head)

    def hoist_mask(self, s: Fragment) -> None:
        """Computes the mask's bounds before the main loop. That costs two registers a row."""
        self._spans = s.held_spans(self._seen_by)

    def mask(self, s: Fragment, step: Step) -> None:
        """Masks S. Only a tile on the band's boundary pays for the band."""
        scoring, keys = self.scoring, Span(self.keys.start, self.keys.start + self.spec.keys)
        if scoring.variant.mask_mod:
            with when(scoring.needs_mask_mod(self._block_list, step.number)):
                s.apply(lambda value, *at: scoring.apply_mask_mod(value, step.place(keys, at)))
        # Past the last query, a mod may give anything.
        mask = scoring.mask & Bounds(rows=scoring.queries.length if scoring.variant.has_mods else None)
        with when(T.Not(mask.keeps_all(step.queries, keys))):
            s.keep_held(self._spans or s.held_spans(self._seen_by), step.queries.start)

    def _step(self, number: Expr, head: Expr, tile: Expr) -> Step:
        start = settled(tile * self.spec.queries)
        return Step(number, settled(head), Span(start, start + self.spec.queries))

    def _seen_by(self, row: Expr) -> Span:
        key = self.keys.start + row
        span = self.scoring.queries_that_see(Span(key, key + 1))
        return Span(span.start, T.Select(key < self.keys.stop, span.stop, 0))


@contextmanager
def each_key_tile(spec: CudaSpec, worker: Worker) -> Iterator[KeyTile]:
    with T.serial(worker.units) as unit:
        length = worker.unit(unit)[0].keys.length
        with T.serial(worker.tile_count(length, spec.keys)) as number:
            here = worker if isinstance(spec, HopperSpec) else _prevent_hoisting(worker)
            scoring, kv_head = here.unit(unit)
            yield KeyTile(spec, scoring, kv_head, worker.tile(number, length, spec.keys))


def _prevent_hoisting(worker: Worker) -> Worker:
    """Hides the indices behind a shuffle. NVRTC would otherwise hoist every tensor's address, and spill."""
    batch, head = (settled(T.shfl_sync(first, 0)) for first in (worker.first_batch, worker.first_head))
    return replace(worker, first_batch=batch, first_head=head)
