"""Softmax, log_softmax, logsumexp and their gradients, for every back end and strategy."""

import math
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.reducers import Element, Sum
from fused_softmax.blocks.scores import scaled_exp
from fused_softmax.rows.kernels.common.reductions import reduce_rows
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.runtime.language.storage import rounded
from fused_softmax.runtime.language.tracing import Buffer, Expr

_C_NAMES = {"float32": "{}f", "float64": "{}"}


def run_online_softmax(tile: RowTile, state: OnlineSoftmax) -> Buffer | None:
    """Takes whole rows into `state`. Returns the factor for the tile's exponentials, if they need one."""
    for _ in tile.input_pass(fill=-math.inf):
        compute_scores(tile)
        state.update(tile, first=not tile.streams)
    return tile.merge(state.partial, state.merge_parts)


def softmax(tile: RowTile) -> None:
    """Softmax or log_softmax. With a `factor` for each row, a softmax is the gradient of logsumexp."""
    task, state = tile.task, OnlineSoftmax(tile)
    rescale = run_online_softmax(tile, state)
    totals = state.finish(empty_is_nan=not (task.causal or {"mask", "bias"} & set(task.dtypes)))

    def factor(slot: Expr) -> tuple[Expr]:
        kept = 1 if tile.streams or rescale is None else rescale[slot]
        upstream = tile.read("factor", slot) if "factor" in task.dtypes else 1
        return (totals.normaliser[slot] * upstream * kept,)

    def log_probability(element: Element) -> Expr:
        """Subtracts in two steps, because a large shift would swallow the logarithm."""
        return T.bind(tile.value(element) - state.shift[element.slot]) - totals.log_sum[element.slot]

    def probability(element: Element) -> Expr:
        return scaled_exp(tile.value(element) - state.shift[element.slot], 1.0) * factors[element.slot]

    (factors,), log = tile.map(factor).buffers, task.op == "log_softmax"
    for _ in tile.output_pass():
        if log or tile.streams:
            compute_scores(tile)
            tile.store(log_probability if log else probability)
        else:  # the tile still holds its exponentials
            tile.scale_rows(factors)
            tile.store(tile.value)


class Score(NamedTuple):
    value: Expr
    slope: Expr | None  # its derivative by the operand, unless that is 1

    def chain(self, gradient: Expr) -> Expr:
        """From the score's gradient to the operand's."""
        return gradient if self.slope is None else gradient * self.slope


def score_of(tile: RowTile, x: Expr, bias: Expr | None = None) -> Score:
    """`x` scaled, then capped, then biased."""
    args, scalars, dtype = tile.args, tile.task.scalars, tile.accumulator
    factor = slope = args.scale if "scale" in scalars else None
    if "softcap" in scalars:
        scale = 1 if factor is None else factor
        x = T.bind(T.call_pure_extern(dtype, _C_NAMES[dtype].format("tanh"), x * (scale / args.softcap)))
        factor, slope = args.softcap, scale * (1 - x * x)
    if factor is None:
        return Score(x if bias is None else x + bias, None)
    # A plain product could be fused with the subtraction of the maximum, and then exceed it.
    addend = T.cast(0, dtype) if bias is None else bias
    return Score(T.call_pure_extern(dtype, _C_NAMES[dtype].format("fma"), x, factor, addend), slope)


def compute_scores(tile: RowTile, name: str = "x") -> None:
    """Sets the tile to an operand's scores, converted and masked. `x` must be padded with -inf."""
    task = tile.task

    def score(element: Element) -> Expr:
        x, out = element[name], task.dtypes.get("out", tile.accumulator)
        if out != task.dtypes[name] and out.endswith("float16"):
            x = rounded(x, str(tile.args.out.dtype))
        return score_of(tile, x, element["bias"] if "bias" in task.dtypes else None).value

    tile.assign(score)
    if "mask" in task.dtypes:  # it is padded with False
        tile.scale_and_mask(mask=tile.where(lambda element: element["mask"] != 0))
    elif name != "x" or {"scale", "softcap"} & set(task.scalars):  # the padding's score is not -inf
        tile.scale_and_mask(mask=tile.where(lambda element: element.in_bounds))
    if task.causal:
        tile.scale_and_mask(mask=tile.operands.causal_mask(tile.first_row, tile.start))


def logsumexp(tile: RowTile) -> None:
    state = _InfinitySafeSoftmax(tile)
    run_online_softmax(tile, state)
    lse = state.finish().lse
    tile.store_rows("result", lambda slot: (lse[slot],))


class _InfinitySafeSoftmax(OnlineSoftmax):
    """An online softmax whose maximum weighs 1 even if it is +inf, which is then PyTorch's logsumexp."""

    def _weight(self, value: Expr, slot: Expr) -> Expr:
        value = T.bind(value)
        return T.Select(value == self.shift[slot], T.cast(1, value.dtype), super()._weight(value, slot))

    def _exp_diff(self, scores: RowTile) -> Buffer:  # type: ignore[override]
        sums = Sum(scores.accumulator).summarise(scores, lambda e: self._weight(scores.value(e), e.slot))
        return sums.buffers[0]


def softmax_backward(tile: RowTile) -> None:
    """The gradient of softmax or log_softmax, from its result `x` and that result's gradient."""
    task, sums, log = tile.task, Sum(tile.accumulator), tile.task.op != "softmax_backward"
    totals = reduce_rows(tile, sums, lambda e: e["grad"] if log else e["grad"] * e["x"], fill=0.0)

    def gradient(element: Element) -> Expr:
        result, grad, (total,) = element["x"], element["grad"], totals[element.slot]
        value = T.bind(grad - scaled_exp(result, 1.0) * total if log else result * (grad - total))
        if task.op == "masked_log_softmax_backward":
            value = T.Select(result == sums.constant(-math.inf), sums.constant(0), value)
        return value * tile.args.scale if "scale" in task.scalars else value

    for _ in tile.output_pass():
        tile.store(gradient)
