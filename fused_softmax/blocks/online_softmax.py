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
    """Row values. A probability is `exp_diff * normaliser`, and its log `scale * (x - shift) - log_sum`."""

    normaliser: Buffer
    log_sum: Buffer
    lse: Buffer


class OnlineSoftmax:
    """The running maximum and sum of softmax(scale * x), over tiles shaped like `scores`.

    `scale` must be positive; apply any other with `scale_and_mask` first. Each thread keeps only its
    share of the sum until `finish`, which saves a cross-lane reduction in every step.
    """

    def __init__(self, scores: Scores, scale: Expr = 1.0) -> None:
        if isinstance(scale, int | float) and not scale > 0:
            raise ValueError(f"scale must be positive, not {scale}: apply it with scale_and_mask instead")
        self._rows, self.scale = scores, scale
        self._highest = Extreme(scores.accumulator, heeds_nan=False)  # the weights carry a NaN to the sum
        self._zero = self._highest.constant(0)
        self.max = scores.row_values(MINUS_INFINITY)
        self.shift = scores.row_values(0.0)
        self._sum = scores.row_values(0.0)
        self._factor = scores.row_values(1.0)

    def update(self, scores: Scores, *, first: bool = False) -> Buffer:
        """Takes in a tile and leaves its exponentials in it. Returns the factor for earlier results.

        `first` promises that there are none, and saves rescaling them.
        """
        factor = self.update_max(scores, first=first)
        self.exponentiate(scores, first=first)
        return factor

    def update_max(self, scores: Scores, *, first: bool = False) -> Buffer:
        """The first half of `update`. The factor it returns is valid until the next step."""
        self._raise_max(scores.row_max(), is_highest=first, rescales=not first)
        return self._factor

    @T.inline
    def exponentiate(self, scores: Scores, *, first: bool = False) -> None:
        """The second half of `update`."""
        share = self._exp_diff(scores)
        for slot in self._rows.each_slot():
            self._sum[slot] = share[slot] if first else self._sum[slot] + share[slot]

    @T.inline
    def include(self, extras: Buffer) -> Buffer:
        """A step that takes in one more element of each row, as row values: an attention sink, say.

        Like `update`, it returns the factor for earlier results.
        """
        self._raise_max(extras)
        if self._rows.leads_its_rows:
            for slot in self._rows.each_slot():
                self._sum[slot] += self._weight(extras[slot], slot)
        return self._factor

    def rescale(self, accumulator: Scores) -> None:
        """Brings a result of the earlier steps up to the current maximum."""
        accumulator.scale_rows(self._factor)

    @T.inline
    def merge(self, other: "OnlineSoftmax") -> tuple[Buffer, Buffer]:
        """Takes in a state with the same layout and scale. Returns the factors for (own, other's) results."""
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
        """The rows' totals. An empty row's probabilities are 0, or with `empty_is_nan` PyTorch's NaN."""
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
        for slot in self._rows.each_slot():
            old, new = T.meta_var(((self.max[slot],), (candidates[slot],)))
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
