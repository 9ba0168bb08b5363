"""The backward's arithmetic on S and dP, whose columns are queries with totals in shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from attention.kernels.common.gradients import QueryTotals, backpropagate
from attention.kernels.common.learning import AtomicGradients, add_atomically
from attention.kernels.common.scoring import ScoreIndex
from attention.kernels.gpu.diagonals import sharing_diagonals
from attention.kernels.gpu.key_tiles import KeyTile, Step
from attention.kernels.gpu.mask_entries import QUERY_AXIS, reading_along
from attention.kernels.gpu.specs import Total
from attention.kernels.gpu.workspace import is_marked
from fused_softmax.blocks import Fragment
from fused_softmax.blocks.conditional_softmax import offset_exp
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.packed_fragment import GROUP
from fused_softmax.blocks.scalars import any_of, minimum
from fused_softmax.runtime.language.inline_ptx import Registers, load_shared
from fused_softmax.runtime.language.tracing import Expr, settled, when


class ScoreGradients:
    """Turns S into P, and dP into dS, each in place.

    That is `backpropagate`, or where the totals have an offset, `recompute` and then `differentiate`.
    """

    def __init__(self, tile: KeyTile, step: Step, totals: Expr, s: Fragment, dp: Fragment) -> None:
        self._tile = tile
        self._step = step
        self._totals = totals  # their address in shared memory
        self._s = s
        self._dp = dp
        self._scoring = reading_along(QUERY_AXIS, tile.scoring)

    def recompute(self) -> None:
        s, scoring = self._s, self._scoring
        if scoring.modifies_scores:
            s.apply(lambda product, *at: scoring.score(product, self._place(at)))
        self._tile.mask(s, self._step)
        self._shift_huge_scores()
        with self._each_register(Total.OFFSET) as (register, offset):
            s[register] = offset_exp(s[register], scoring.softmax_scale, offset)

    def differentiate(self) -> None:
        with self._each_register(Total.DELTA) as (register, delta):
            self._dp[register] = self._s[register] * (self._dp[register] - delta)

    def backpropagate(self) -> None:
        """Finds P and dS in one pass, for scores with any options. S must be masked already."""
        s, dp = self._s, self._dp
        captured = AtomicGradients(self._scoring.args, self._scoring.variant)
        planes = Total.SHIFT, Total.NORMALISER, Total.DELTA
        with s.each_chunk(dp) as (count, first_column):
            first = self._place(s.position(0)).moved(first_column, 0)
            scoring_of = sharing_diagonals(self._scoring, s, count, first, is_transposed=True)
            with self._each_register(*planes, chunk=(count, first_column)) as (r, *totals):
                at = self._place(s.position(r)).moved(first_column, 0)
                results = backpropagate(
                    scoring_of(r), at, s[r], dp[r], QueryTotals(*totals), add_atomically, captured
                )
                s[r], dp[r] = map(settled, results)
        captured.flush()

    def _shift_huge_scores(self) -> None:
        """Subtracts the shift from the scores of marked queries. They are rare, so this may be slow."""
        s = self._s
        queries = self._scoring.queries
        size = self._tile.spec.queries
        count = max(size // WARP, 2)  # of the offsets that a lane looks at
        offsets = T.alloc_local((count,), "uint32")
        load_shared(self._totals + 4 * (lane() * count % size), Registers(offsets, count, access="="))
        any_marked = T.any_sync(is_marked(any_of(*(offsets[i] for i in range(count))))) != 0
        with when(any_marked), self._each_register(Total.OFFSET) as (register, offset):
            at = self._place(s.position(register))
            slot, row = queries.locate(minimum(at.query, queries.length - 1))
            difference = settled(s[register] - self._scoring.args.shift[slot, at.head, row])
            # A huge score may round differently than it did in the forward pass, and must not overflow.
            shifted = T.Select(difference > 0, 0.0, difference)
            s[register] = T.Select(is_marked(offset), shifted, s[register])

    @contextmanager
    def _each_register(
        self, *planes: Total, chunk: tuple[int, Expr] | None = None
    ) -> Iterator[tuple[Expr, ...]]:
        """A loop that gives each register's number, and its query's value in each of `planes`."""
        spec = self._tile.spec
        count, first_column = chunk or (self._s.layout.registers, 0)
        pairs = T.alloc_local((2 * len(planes),), "float32")
        first = self._s.position(0)[1] + first_column
        layout = self._s.layout
        with T.unroll(count // layout.rows_per_lane // 2) as group:
            for number, plane in enumerate(planes):
                column = spec.totals.index(plane) * spec.queries + group * GROUP + first
                load_shared(self._totals + 4 * column, Registers(pairs, 2, 2 * number, "="))
            with self._s.each_slot() as slot, T.unroll(2) as i:
                register = layout.register(slot, 2 * group + i)
                yield register, *(pairs[2 * number + i] for number in range(len(planes)))

    def _place(self, position: tuple[Expr, ...]) -> ScoreIndex:
        return self._step.place(self._tile.keys, position)
