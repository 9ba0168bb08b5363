"""The online softmax with conditional rescaling: the fewest instructions for a 16-bit P."""

import operator

import tilelang.language as T

from fused_softmax.blocks.collectives import require_warps_together
from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import Scope
from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.scalars import any_of
from fused_softmax.blocks.scores import LOG2_E, MINUS_INFINITY, Scores
from fused_softmax.runtime.language.tracing import Buffer, Expr, when

_HEADROOM = 8.0  # in powers of two, by which P may exceed 1. float16 has room for 15
_MAX_OFFSET = 256.0  # up to here, an offset's rounding changes P by at most 2^-16


def offset_exp(score: Expr, scale: Expr, offset: Expr) -> Expr:
    """exp(scale * score) * 2^offset, with one FMA before the exponential."""
    return T.exp2(T.call_pure_extern("float32", "fmaf", score, T.cast(scale * LOG2_E, "float32"), offset))


def is_huge(offset: Expr) -> Expr:
    """Whether `offset_exp` would be inaccurate, so that the maximum must be subtracted first."""
    return T.abs(offset) > _MAX_OFFSET


class ConditionalSoftmax(OnlineSoftmax):
    """An `OnlineSoftmax` that rescales only when it must, as FlashAttention 4 does.

    A row keeps its shift until a score's exponential would exceed 256. While that happens in no row of a
    warp, a step has no shuffle, and `rescale` does nothing. Each row decides for itself, so its bits do not
    depend on the others. An exponential takes one FMA and has a relative error of up to 2^-16, which rounding
    P to 16 bits hides. For a float32 P, use `OnlineSoftmax`.

    Of that class's methods it has only the three below, and it refuses the others.

    Args:
        scores: A float32 fragment with the layout of the tiles to come. Each row must lie within a warp.
        scale: A positive factor on the scores.
        saves_registers: Frees two registers per row between steps, for five more instructions per step.

    Raises:
        ValueError: `scores` is not such a fragment, or `scale` is a number that is not positive.

    Members:
        update, rescale, finish

    Example:
        softmax = ConditionalSoftmax(s, dim**-0.5)
        ...
        softmax.update(s)
        softmax.rescale(o)
        ...
        o.scale_rows(softmax.finish().normaliser)
    """

    def __init__(self, scores: Fragment, scale: Expr = 1.0, *, saves_registers: bool = False) -> None:
        if not isinstance(scores, Fragment) or scores.dtype != "float32" or scores.layout.scope > Scope.WARP:
            raise ValueError(
                "scores must be a float32 fragment whose rows each lie within a warp, since warps skip steps "
                "on their own: for any other, use OnlineSoftmax"
            )
        super().__init__(scores, scale)
        self._scores = scores
        self._has_true_max = False
        self._saves_registers = saves_registers
        self._own_max = scores.row_values(MINUS_INFINITY)  # over this thread's elements alone
        self._limit = scores.row_values(MINUS_INFINITY)  # a score above it moves the row's shift
        self._offset = scores.row_values(0.0)  # for `offset_exp`
        self._rescales = T.alloc_local((1,), "int32")  # whether the last step moved a shift in this warp

    @T.inline
    def update(self, scores: Fragment) -> None:
        """Takes one step: adds the tile `scores` to the sum, and replaces it by its exponentials, up to 256.

        Raises:
            ValueError: The tile's threads hold other rows, or only part of a warp would reach the call.
        """
        self._require_step(scores)
        if self._saves_registers:
            self._derive_from_max()
        scores.fold_own(self._own_max, T.max)
        exceeds = T.meta_var([self._own_max[slot] > self._limit[slot] for slot in list(range(scores.slots))])
        self._rescales[0] = T.any_sync(any_of(*exceeds))
        with when(self._rescales[0] != 0):
            self._move_shifts(scores)
        for register in T.unroll(scores.layout.registers):
            slot = T.meta_var(scores.layout.slot(register))
            scores[register] = offset_exp(scores[register], self.scale, self._offset[slot])
        scores.fold_own(self._sum, operator.add)

    @T.inline
    def rescale(self, accumulator: Scores) -> None:
        """Brings `accumulator`, a result of earlier steps, to the new shifts, if the last step moved any."""
        if self._rescales[0] != 0:
            accumulator.scale_rows(self._factor)

    def update_max(self, scores: Scores, *, first: bool = False) -> Buffer:
        raise _only_online("update_max")

    def exponentiate(self, scores: Scores, *, first: bool = False) -> None:
        raise _only_online("exponentiate")

    def include(self, extras: Buffer) -> Buffer:
        if not self._has_true_max:  # later steps would keep the old offset, and `rescale` miss the factor
            raise _only_online("include")
        return super().include(extras)

    def merge(self, other: OnlineSoftmax) -> tuple[Buffer, Buffer]:
        raise _only_online("merge")

    @property
    def rescaling(self) -> tuple[Buffer, ...]:
        """The registers that `rescale` reads. A warp that is given them need not take the step itself."""
        return self._factor, self._rescales

    @property
    def progress(self) -> tuple[Buffer, ...]:
        """The registers from which `finalise_max` and `finish` go on after the last step."""
        return self.max, self._own_max, self._sum

    def depends_on_sums(self) -> Expr:
        """A condition that is always true, but that no compiler can decide before the last exponential."""
        return T.any_sync(sum(self._sum[slot] for slot in range(self._scores.slots)) < 0) == 0

    def finalise_max(self) -> Buffer:
        """After the last step, makes each shift its row's true max. Returns earlier results' factor."""
        self._has_true_max = True
        self._raise_max(self._row_max())
        return self._factor

    def _require_step(self, scores: Fragment) -> None:
        if not isinstance(scores, Fragment) or scores.dtype != "float32":
            raise ValueError("scores must be a float32 fragment: copy_to one, or use OnlineSoftmax")
        scores.require_own(self._offset, "a ConditionalSoftmax's shifts")
        require_warps_together("a ConditionalSoftmax's vote")

    @T.inline
    def _move_shifts(self, scores: Fragment) -> None:
        maxima = self._row_max()
        subtracted = scores.row_values()
        for slot in scores.each_slot():
            maxima[slot] = T.Select(maxima[slot] > self._limit[slot], maxima[slot], MINUS_INFINITY)
        self._raise_max(maxima)
        self._derive_from_max()
        for slot in scores.each_slot():
            is_shifted_here = self._limit[slot] == MINUS_INFINITY
            subtracted[slot] = T.Select(is_shifted_here, self.shift[slot], 0.0)
        if T.any_sync(any_of(*[subtracted[slot] != 0 for slot in list(range(scores.slots))])) != 0:
            scores.shift_rows(subtracted)

    @T.inline
    def _derive_from_max(self) -> None:
        """A row that is empty, or has huge scores, gets no offset, and a limit that any score exceeds."""
        for slot in self._scores.each_slot():
            offset = self.max[slot] * (self.scale * -LOG2_E)
            limit = self.max[slot] + _HEADROOM / LOG2_E / self.scale
            self._offset[slot] = T.Select(is_huge(offset), 0.0, offset)
            self._limit[slot] = T.Select(is_huge(offset), MINUS_INFINITY, limit)

    @T.inline
    def _row_max(self) -> Buffer:
        maxima = self._scores.row_values()
        for slot in self._scores.each_slot():
            maxima[slot] = self._own_max[slot]
        self._scores.across_lanes(maxima, T.max)
        return maxima


def _only_online(method: str) -> ValueError:
    return ValueError(f"a ConditionalSoftmax has no {method}, since its max may lag: use OnlineSoftmax")
