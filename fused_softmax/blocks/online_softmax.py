"""The online softmax: the one recurrence behind softmax, cross-entropy and attention, on every back end."""

import math
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.reducers import Extreme, FoldParts, Sum
from fused_softmax.blocks.scores import MINUS_INFINITY, Scores, scaled_exp
from fused_softmax.blocks.states import States
from fused_softmax.runtime.language.tracing import Buffer, Expr


@dataclass(frozen=True)
class Totals:
    """The row values that `OnlineSoftmax.finish` returns.

    A probability is `exp(scale * (x - shift)) * normaliser`, and its log is `scale * (x - shift) - log_sum`.
    """

    normaliser: Buffer
    log_sum: Buffer
    lse: Buffer


class OnlineSoftmax:
    """The running max and sum of `softmax(scale * x)`, over rows that arrive one tile at a time.

    A step takes a tile `s`, and is exact for wholly masked tiles and rows:

        new_max = max(old_max, row_max(s));   shift = 0 if new_max is -inf else new_max
        p = exp(scale * (s - shift));   factor = exp(scale * (old_max - shift))
        sum = factor * sum + row_sum(p)

    Each thread keeps only its share of the sum until `finish`, which saves a cross-lane reduction per step.

    Args:
        scores: A fragment whose threads hold the same rows as the tiles to come.
        scale: A positive factor on the scores. Apply any other with `scale_and_mask` first.

    Raises:
        ValueError: `scale` is a number that is not positive.

    Members:
        update, update_max, exponentiate, rescale, include, merge, finish

    Example:
        state = OnlineSoftmax(s, scale=DIM**-0.5)
        ...
        for step in T.serial(steps.start, steps.stop):
            ...
            state.update(s)
            state.rescale(o)  # the max may have grown
            s.copy_to(p)
            gemm(o, p, v_tile)
            ...
        o.scale_rows(state.finish().normaliser)
    """

    def __init__(self, scores: Scores, scale: Expr = 1.0) -> None:
        if isinstance(scale, int | float) and not scale > 0:
            raise ValueError(f"scale must be positive, not {scale}: apply it with scale_and_mask instead")
        self._rows = scores
        self.scale = scale
        self._highest = Extreme(scores.accumulator, heeds_nan=False)  # the weights carry a NaN to the sum
        self._zero = self._highest.constant(0)
        self.max = scores.row_values(MINUS_INFINITY)
        self.shift = scores.row_values(0.0)
        self._sum = scores.row_values(0.0)
        self._factor = scores.row_values(1.0)

    def update(self, scores: Scores, *, first: bool = False) -> Buffer:
        """Takes one step: adds a tile to the max and the sum, and replaces it by its exponentials, `p`.

        Args:
            scores: The tile.
            first: Promises that this is the first step, which saves the rescaling. The factor is then 1.

        Returns:
            Row values: the factor that brings earlier results up to the new max, valid until the next step.
        """
        factor = self.update_max(scores, first=first)
        self.exponentiate(scores, first=first)
        return factor

    def update_max(self, scores: Scores, *, first: bool = False) -> Buffer:
        """Does the first half of `update`, with the same `scores` and `first`, and returns the same factor.

        The two halves let a kernel put other work between them.

        Example:
            state.update_max(left)
            state.exponentiate(left)
        """
        self._raise_max(scores.row_max(), is_highest=first, rescales=not first)
        return self._factor

    @T.inline
    def exponentiate(self, scores: Scores, *, first: bool = False) -> None:
        """Does the second half of `update`, with the `scores` and `first` that `update_max` was given."""
        share = self._exp_diff(scores)
        for slot in self._rows.each_slot():
            self._sum[slot] = share[slot] if first else self._sum[slot] + share[slot]

    def include(self, extras: Buffer) -> Buffer:
        """Takes a step over one more element per row, such as an attention sink.

        Args:
            extras: Row values: each row's extra score.

        Returns:
            The factor for earlier results, as `update` does.

        Example:
            state.include(left.load_row_values(sinks, (0,)))
            state.rescale(left)
        """
        return self._include(extras)

    def poison(self) -> None:
        """After the last step, makes every row's totals NaN."""
        self._include(self._rows.row_values(math.nan))

    @T.inline
    def _include(self, extras: Buffer) -> Buffer:
        self._raise_max(extras)
        if self._rows.leads_its_rows:
            for slot in self._rows.each_slot():
                self._sum[slot] += self._weight(extras[slot], slot)
        return self._factor

    def rescale(self, accumulator: Scores) -> None:
        """Multiplies `accumulator`, a fragment with a result of earlier steps, by the last step's factor."""
        accumulator.scale_rows(self._factor)

    @T.inline
    def merge(self, other: "OnlineSoftmax") -> tuple[Buffer, Buffer]:
        """Includes the max and the sum of `other`, a state with the same rows and scale over other columns.

        Returns:
            Two row values: the factor for this state's results, and the factor for those of `other`.

        Example:
            own_factor, other_factor = state.merge(other)
            left.scale_rows(own_factor)
            right.scale_rows(other_factor)
        """
        self._raise_max(other.max)
        theirs = self._rows.row_values()
        for slot in self._rows.each_slot():
            theirs[slot] = self._weight(other.max[slot], slot)
            self._sum[slot] += other._sum[slot] * theirs[slot]
        return self._factor, theirs

    @property
    def partial(self) -> States:
        """The maximum and the sum so far, which is all that `merge_parts` needs of a part of a row."""
        return States((self.max, self._sum))

    def merge_parts(self, fold: FoldParts) -> Buffer:
        """Becomes the state of whole rows, from the `partial` of all their parts, its own included.

        With the maximum found first, a part costs one exponential. Returns the factor for earlier results.
        """
        self._raise_max(*fold(self._highest, lambda part, _: part[:1]).buffers, is_highest=True)
        sums = fold(Sum(self._rows.accumulator), lambda part, slot: (part[1] * self._weight(part[0], slot),))
        with self._rows.each_slot() as slot:
            T.buffer_store(self._sum, sums[slot][0], [slot])
        return self._factor

    @T.inline
    def finish(self, empty_is_nan: bool = False) -> Totals:
        """Completes the sum across lanes, and returns the rows' totals.

        Args:
            empty_is_nan: Makes the probabilities of a wholly masked row NaN, as PyTorch's are, and not 0.

        Returns:
            An object with three row values: `normaliser`, which is `1 / sum`; `log_sum`; and `lse`, the
            log-sum-exp of the scaled scores. By default, an empty row has 0, 0 and `-inf`.
        """
        total, normaliser, log_sum, lse = [self._rows.row_values() for _ in range(4)]
        for slot in self._rows.each_slot():
            total[slot] = self._sum[slot]
        self._rows.sum_shares(total)
        for slot in self._rows.each_slot():
            is_empty = T.meta_var(False if empty_is_nan else total[slot] == 0)
            normaliser[slot] = T.Select(is_empty, self._zero, 1 / total[slot])
            log_sum[slot] = T.Select(is_empty, self._zero, T.log(total[slot]))
            lse[slot] = self.shift[slot] * self.scale + T.log(total[slot])
        return Totals(normaliser, log_sum, lse)

    def _shift_for(self, maximum: Expr) -> Expr:
        """What is subtracted from a row: its maximum, or 0 while it is empty, as -inf minus -inf is NaN."""
        return T.Select(maximum == self._highest.constant(-math.inf), self._zero, maximum)

    @T.inline
    def _raise_max(self, candidates: Buffer, is_highest: bool = False, rescales: bool = True) -> None:
        """Moves the max up to `candidates`. `is_highest` promises that none is below the current max."""
        for slot in self._rows.each_slot():
            old = T.meta_var((self.max[slot],))
            new = T.meta_var((candidates[slot],))
            highest = (new if is_highest else self._highest.combine(old, new))[0]
            self.shift[slot] = self._shift_for(highest)
            if rescales:
                self._factor[slot] = self._weight(self.max[slot], slot)
                self._sum[slot] *= self._factor[slot]
            self.max[slot] = highest

    def _weight(self, value: Expr, slot: Expr) -> Expr:
        return scaled_exp(value - self.shift[slot], self.scale)

    def _exp_diff(self, scores: Scores) -> Buffer:
        return scores.exp_diff(self.shift, self.scale)
