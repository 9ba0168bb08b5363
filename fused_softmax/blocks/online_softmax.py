"""The online softmax: the `MaxAndSum` reducer taken a tile at a time, in steps that a kernel can overlap."""

from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.reducers import MaxAndSum
from fused_softmax.blocks.scores import MINUS_INFINITY, Scores
from fused_softmax.runtime.tracing import Buffer, Expr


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
        self._pair = MaxAndSum("float32", scale)
        self.max = scores.row_values(MINUS_INFINITY)
        self.shift = scores.row_values(0.0)  # the maximum, or 0 while the row is empty
        self._sum = scores.row_values(0.0)
        self._factor = scores.row_values(1.0)

    def update(self, scores: Scores) -> Buffer:
        """Takes in a tile and leaves its exponentials in it. Returns the factor for earlier results."""
        factor = self.update_max(scores)
        self.exponentiate(scores)
        return factor

    def update_max(self, scores: Scores) -> Buffer:
        """The first half of `update`. The factor it returns is valid until the next step."""
        self._raise_max(scores.row_max())
        return self._factor

    @T.inline
    def exponentiate(self, scores: Scores) -> None:
        """The second half of `update`."""
        share = scores.exp_diff(self.shift, self.scale)
        for slot in self._rows.each_slot():
            self._sum[slot] += share[slot]

    @T.inline
    def include(self, extras: Buffer) -> Buffer:
        """A step that takes in one more element of each row, as row values: an attention sink, say.

        Like `update`, it returns the factor for earlier results.
        """
        self._raise_max(extras)
        if self._rows.leads_its_rows:
            for slot in self._rows.each_slot():
                self._sum[slot] += self._pair.weight(extras[slot], self.shift[slot])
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
            theirs[slot] = self._pair.weight(other.max[slot], self.shift[slot])
            self._sum[slot] += other._sum[slot] * theirs[slot]
        return self._factor, theirs

    @T.inline
    def finish(self, empty_is_nan: bool = False) -> Totals:
        """A row with nothing in it has probabilities 0 and LSE -inf; with `empty_is_nan`, PyTorch's NaN."""
        total, normaliser, log_sum, lse = [self._rows.row_values() for _ in range(4)]
        for slot in self._rows.each_slot():
            total[slot] = self._sum[slot]
        self._rows.sum_shares(total)
        for slot in self._rows.each_slot():
            normaliser[slot] = self._pair.normaliser(total[slot], empty_is_nan)
            log_sum[slot] = self._pair.log_sum(total[slot], empty_is_nan)
            lse[slot] = self._pair.lse(self.shift[slot], total[slot])
        return Totals(normaliser, log_sum, lse)

    @T.inline
    def _raise_max(self, candidates: Buffer) -> None:
        for slot in self._rows.each_slot():
            highest = self._pair.highest.combine((self.max[slot],), (candidates[slot],))[0]
            self.shift[slot] = self._pair.shift(highest)
            self._factor[slot] = self._pair.weight(self.max[slot], self.shift[slot])
            self._sum[slot] *= self._factor[slot]
            self.max[slot] = highest
