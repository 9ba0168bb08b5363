"""The task of a GPU's backward programs: a tile of keys, and the tiles of queries that see it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tilelang.language as T

from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.gradients import Worker
from attention.kernels.common.ordering import first_tile
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.kernels.common.sequences import RowSet
from attention.kernels.gpu.specs import BackwardSpec
from attention.options import BLOCK_LISTS, CU_SEQLENS_Q
from fused_softmax.blocks import Bounds, Fragment, Span
from fused_softmax.blocks.layout import MMA_ROWS
from fused_softmax.blocks.scalars import quotient, remainder
from fused_softmax.runtime.language.inline_ptx import global_address, opaque
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, rolled, settled, variable, when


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
    """A tile of keys and its `steps`: one per tile of queries, of each query head that shares it."""

    def __init__(self, spec: BackwardSpec, scoring: Scoring, kv_head: Expr, keys: Span) -> None:
        self.spec = spec
        self.scoring = scoring
        self.kv_head = kv_head
        self.keys = keys
        self.rows = scoring.keys.rows(keys, kv_head)
        args = scoring.args
        number = quotient(keys.start, spec.keys)
        self._dq_copy = remainder(number, args.dq_sums.shape[0])
        group = quotient(args.q.shape[2], args.k.shape[2])
        # A list counts all the tiles of each head, and itself leaves out those that the band empties.
        queries = (
            Span(0, scoring.queries.length)
            if spec.variant.has(BLOCK_LISTS)
            else scoring.queries_that_see(keys)
        )
        tiles = queries.tiles(spec.queries)
        self._per_head = settled(tiles.stop - tiles.start)
        self._start, self._stop = opaque(tiles.start * spec.queries), opaque(tiles.stop * spec.queries)
        self._first_head = kv_head * group
        self._block_list = BlockList.of(args, scoring.batch, kv_head, number)
        self._spans: list[Span] = []
        self.steps = self._block_list.count if self._block_list else opaque(self._per_head * group)

    def step(self, number: Expr) -> Step:
        place = self._block_list.tile(number) if self._block_list else number
        head, tile = quotient(place, self._per_head), remainder(place, self._per_head)
        start = settled(self._start + tile * self.spec.queries)
        return Step(number, settled(self._first_head + head), Span(start, start + self.spec.queries))

    def after(self, step: Step) -> Step:
        """Advances without dividing: a division would cost a register and spill."""
        if self._block_list:
            return self.step(step.number + 1)
        wraps = step.queries.stop == self._stop
        start = settled(T.Select(wraps, self._start, step.queries.stop))
        head = settled(step.head + T.Cast("int32", wraps))
        return Step(step.number + 1, head, Span(start, start + self.spec.queries))

    @contextmanager
    def each_step(self) -> Iterator[Step]:
        head, start = variable(self._first_head), variable(self._start)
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

    def totals_address(self, planes: int) -> Callable[[Step], Expr]:
        """Where a step's totals are in the workspace, which workspace.py describes."""
        return self._in_workspace(self.scoring.args.totals, (), self.spec.queries, planes, 0)

    def dq_address(self, row: Expr, column: Expr) -> Callable[[Step], Expr]:
        """Where the sums of a step's dQ are, from the slab at `row` and the group at `column` on."""
        offset = row * self.spec.dim + column * MMA_ROWS
        return self._in_workspace(
            self.scoring.args.dq_sums, (self._dq_copy,), MMA_ROWS, self.spec.dim, offset
        )

    def hoist_mask(self, s: Fragment) -> None:
        """Computes the mask's bounds before the main loop. That costs two registers a row."""
        self._spans = s.held_spans(self._seen_by)

    def mask(self, s: Fragment, step: Step) -> None:
        """Masks S. Only a tile on the band's boundary pays for the band."""
        scoring = self.scoring
        keys = Span(self.keys.start, self.keys.start + self.spec.keys)
        if scoring.variant.mask_mod:
            with when(scoring.needs_mask_mod(self._block_list, step.number)):
                s.apply(lambda value, *at: scoring.apply_mask_mod(value, step.place(keys, at)))
        # Past the last query, a mod may give anything.
        mask = scoring.mask & Bounds(rows=scoring.queries.length if scoring.variant.has_mods else None)
        with when(T.Not(mask.keeps_all(step.queries, keys))):
            s.keep_held(self._spans or s.held_spans(self._seen_by), step.queries.start)

    def _in_workspace(
        self, tensor: Buffer, copy: tuple[Expr, ...], size: int, floats: int, offset: Expr
    ) -> Callable[[Step], Expr]:
        """A step's address in `tensor`, whose pieces are `size` queries of `floats` each."""
        scoring = self.scoring
        earlier = 0  # the pieces of the packed sequences before this one
        if self.spec.variant.has(CU_SEQLENS_Q):
            earlier = first_tile(scoring.args.cu_seqlens_q, scoring.args.q.shape[1], scoring.batch, size)
        first = opaque(global_address(tensor, *copy, scoring.queries.slot, 0, earlier, offset))

        def address(step: Step) -> Expr:
            elements = step.head * tensor.strides[-3] + T.Cast("int64", step.queries.start) * floats
            return first + T.Cast("uint64", 4 * elements)

        return address

    def _seen_by(self, row: Expr) -> Span:
        key = self.keys.start + row
        span = self.scoring.queries_that_see(Span(key, key + 1))
        return Span(span.start, T.Select(key < self.keys.stop, span.stop, 0))


@contextmanager
def each_key_tile(spec: BackwardSpec, find_worker: Callable[[], Worker]) -> Iterator[KeyTile]:
    """A loop over a worker's tiles. It finds the worker anew for each, so that no register need hold it."""
    worker = find_worker()
    with T.serial(worker.units) as unit:
        length = worker.unit(unit)[0].keys.length
        number = variable(worker.tile_count(length, spec.keys))
        with T.While(number > 0):  # counting down takes one register less
            assign(number, number - 1)
            worker = find_worker()
            scoring, kv_head = worker.unit(unit)
            yield KeyTile(spec, scoring, kv_head, worker.tile(number, scoring.keys.length, spec.keys))
