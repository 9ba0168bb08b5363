"""Softmax, log_softmax, logsumexp and their gradients, for every back end and strategy."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax, Totals
from fused_softmax.blocks.reducers import Element, FoldParts, Sum
from fused_softmax.blocks.scores import Scores, scaled_exp
from fused_softmax.blocks.states import States
from fused_softmax.rows.kernels.common.reductions import reduce_rows
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.descriptors import OUT, Operand, X
from fused_softmax.rows.operations.losses import SOFTCAP
from fused_softmax.rows.operations.softmax import BIAS, CAUSAL, FACTOR, GRAD, MASK, SCALE
from fused_softmax.runtime.language.storage import rounded
from fused_softmax.runtime.language.tracing import Buffer, Expr


class SoftmaxState(Protocol):
    """An `OnlineSoftmax`, or what steps one along."""

    @property
    def partial(self) -> States: ...

    def update(self, scores: Scores, *, first: bool = False) -> Buffer: ...

    def merge_parts(self, fold: FoldParts) -> Buffer: ...


def run_online_softmax(tile: RowTile, state: SoftmaxState) -> Buffer | None:
    """Takes whole rows into `state`. Returns the factor for the tile's exponentials, if they need one."""
    for _ in tile.input_pass(fill=-math.inf):
        compute_scores(tile)
        state.update(tile, first=not tile.streams)
    return tile.merge(state.partial, state.merge_parts)


def softmax(tile: RowTile) -> None:
    """Writes the softmax. With the operand `factor`, that is the gradient of logsumexp."""
    state, _, factors = _normalise(tile)

    def probability(element: Element) -> Expr:
        return scaled_exp(tile.value(element) - state.shift[element.slot], 1.0) * factors[element.slot]

    for _ in tile.output_pass():
        if tile.streams:
            compute_scores(tile)
            tile.store(probability)
        else:  # the tile still holds its exponentials
            tile.scale_rows(factors)
            tile.store(tile.value)


def log_softmax(tile: RowTile) -> None:
    state, totals, _ = _normalise(tile)

    def log_probability(element: Element) -> Expr:
        """Subtracts in two steps, because a large shift would swallow the logarithm."""
        return T.bind(tile.value(element) - state.shift[element.slot]) - totals.log_sum[element.slot]

    for _ in tile.output_pass():
        compute_scores(tile)
        tile.store(log_probability)


def _normalise(tile: RowTile) -> tuple[OnlineSoftmax, Totals, Buffer]:
    """Reduces whole rows. Returns their state, their totals, and the factors of their exponentials."""
    state = OnlineSoftmax(tile)
    rescale = run_online_softmax(tile, state)
    totals = state.finish(empty_is_nan=not tile.task.is_masked)

    def factor(slot: Expr) -> tuple[Expr]:
        kept = 1 if tile.streams or rescale is None else rescale[slot]
        upstream = tile.read(FACTOR, slot) if tile.task.has(FACTOR) else 1
        return (totals.normaliser[slot] * upstream * kept,)

    (factors,) = tile.map(factor).buffers
    return state, totals, factors


class Score(NamedTuple):
    value: Expr
    slope: Expr | None  # its derivative by the operand, unless that is 1

    def chain(self, gradient: Expr) -> Expr:
        """Returns the operand's gradient, from the score's."""
        return gradient if self.slope is None else gradient * self.slope


def score_of(tile: RowTile, x: Expr, bias: Expr | None = None) -> Score:
    """Returns `x` scaled, then capped, then biased."""
    dtype = tile.accumulator
    scale = tile.scalar(SCALE)
    softcap = tile.scalar(SOFTCAP)
    if softcap is not None:
        scale = 1 if scale is None else scale
        x = T.bind(_c_math("tanh", dtype, x * (scale / softcap)))
        factor = softcap
        slope = scale * (1 - x * x)
    elif scale is not None:
        factor = slope = scale
    else:
        return Score(x if bias is None else x + bias, None)
    # A plain product could be fused with the subtraction of the maximum, and then exceed it.
    addend = T.cast(0, dtype) if bias is None else bias
    return Score(_c_math("fma", dtype, x, factor, addend), slope)


def _c_math(function: str, dtype: str, *arguments: Expr) -> Expr:
    """Calls a function of C's math library, whose float32 version ends in "f"."""
    return T.call_pure_extern(dtype, f"{function}f" if dtype == "float32" else function, *arguments)


def compute_scores(tile: RowTile, operand: Operand = X) -> None:
    """Sets the tile to an operand's scores, converted and masked. `x` must be padded with -inf."""
    task = tile.task
    result_dtype = task.dtypes.get(OUT.name, tile.accumulator)
    # The operand is converted to the result's dtype first, as in PyTorch. Only a 16-bit one changes it.
    rounds = result_dtype != task.dtypes[operand.name] and result_dtype.endswith("float16")

    def score(element: Element) -> Expr:
        x = element[operand.name]
        if rounds:
            x = rounded(x, str(tile.args.out.dtype))
        return score_of(tile, x, element[BIAS.name] if task.has(BIAS) else None).value

    tile.assign(score)
    if task.has(MASK):  # it is padded with False
        tile.scale_and_mask(mask=tile.where(lambda element: element[MASK.name] != 0))
    elif operand != X or task.has(SCALE) or task.has(SOFTCAP):  # the padding's score is not -inf
        tile.scale_and_mask(mask=tile.where(lambda element: element.in_bounds))
    if task.has(CAUSAL):
        tile.scale_and_mask(mask=tile.operands.causal_mask(tile.first_row, tile.start))


def logsumexp(tile: RowTile) -> None:
    state = InfinitySafeSoftmax(tile)
    run_online_softmax(tile, state)
    lse = state.finish().lse
    tile.store_rows(lambda slot: (lse[slot],))


class InfinitySafeSoftmax(OnlineSoftmax):
    """An online softmax whose maximum weighs 1 even if it is +inf, which is then PyTorch's logsumexp."""

    def _weight(self, value: Expr, slot: Expr) -> Expr:
        value = T.bind(value)
        return T.Select(value == self.shift[slot], T.cast(1, value.dtype), super()._weight(value, slot))

    def _exp_diff(self, scores: RowTile) -> Buffer:  # type: ignore[override]
        sums = Sum(scores.accumulator).summarise(scores, lambda e: self._weight(scores.value(e), e.slot))
        return sums.buffers[0]


# In the gradients, `x` is the forward result y, and `grad` its gradient dy.


def softmax_backward(tile: RowTile) -> None:
    _backward(tile, term=lambda y, dy: dy * y, gradient=lambda y, dy, total: T.bind(y * (dy - total)))


def log_softmax_backward(tile: RowTile) -> None:
    _backward(tile, term=lambda y, dy: dy, gradient=_log_softmax_gradient)


def masked_log_softmax_backward(tile: RowTile) -> None:
    """As `log_softmax_backward`, but a masked element gets the gradient 0."""
    constant = Sum(tile.accumulator).constant

    def gradient(y: Expr, dy: Expr, total: Expr) -> Expr:
        value = _log_softmax_gradient(y, dy, total)
        return T.Select(y == constant(-math.inf), constant(0), value)

    _backward(tile, term=lambda y, dy: dy, gradient=gradient)


def _log_softmax_gradient(y: Expr, dy: Expr, total: Expr) -> Expr:
    return T.bind(dy - scaled_exp(y, 1.0) * total)


def _backward(
    tile: RowTile, term: Callable[[Expr, Expr], Expr], gradient: Callable[[Expr, Expr, Expr], Expr]
) -> None:
    """Writes `gradient(y, dy, total)`, scaled, where `total` is the row's sum of `term(y, dy)`."""
    totals = reduce_rows(tile, Sum(tile.accumulator), lambda e: term(e[X.name], e[GRAD.name]), fill=0.0)
    scale = tile.scalar(SCALE)

    def scaled_gradient(element: Element) -> Expr:
        (total,) = totals[element.slot]
        value = gradient(element[X.name], element[GRAD.name], total)
        return value if scale is None else value * scale

    for _ in tile.output_pass():
        tile.store(scaled_gradient)
