"""What each row operation computes, for every back end and strategy."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks import reducers
from fused_softmax.blocks.reducers import MaxAndSum, Reducer, Sum
from fused_softmax.blocks.states import State
from fused_softmax.rows.kernels.common.cross_entropy import CrossEntropy, CrossEntropyBackward
from fused_softmax.rows.kernels.common.walk import Element, Operation, Row
from fused_softmax.rows.specs import RowKernel
from fused_softmax.runtime.storage import rounded
from fused_softmax.runtime.tracing import Expr

_REDUCERS: dict[str, Callable[[str, Any], Reducer]] = {
    "sum": lambda dtype, _: Sum(dtype),
    "mean": lambda dtype, _: reducers.Mean(dtype),
    "max": lambda dtype, _: reducers.Extreme(dtype, 1),
    "min": lambda dtype, _: reducers.Extreme(dtype, -1),
    "prod": lambda dtype, _: reducers.Product(dtype),
    "norm2": lambda dtype, _: reducers.Norm2(dtype),
    "logsumexp": lambda dtype, _: reducers.LogSumExp(dtype),
    "var": lambda dtype, args: reducers.Welford(dtype, args.correction, root=False),
    "std": lambda dtype, args: reducers.Welford(dtype, args.correction, root=True),
    "argmax": lambda dtype, _: reducers.Position(dtype, 1),
    "argmin": lambda dtype, _: reducers.Position(dtype, -1),
}


class Reduction(Operation):
    """A scan too: the walk writes its running results."""

    def __init__(self, spec: RowKernel, args: Any) -> None:
        super().__init__(spec, args)
        self.reducer: Reducer = _REDUCERS[self.task.op.removeprefix("cum")](self.dtype, args)

    def conclude(self, row: Row, state: State) -> State:
        row.store("result", self.reducer.finish(state, T.cast(self.args.cols, self.dtype)))
        return ()


class Softmax(Operation):
    """Also log_softmax, and with a `factor` for each row the gradient of logsumexp."""

    def __init__(self, spec: RowKernel, args: Any) -> None:
        super().__init__(spec, args)
        self.reducer: MaxAndSum = MaxAndSum(self.dtype)
        self.log = self.task.op == "log_softmax"
        self.keeps = not self.log
        self.padding = None if "scale" in self.task.scalars else -math.inf  # a scale may be 0 or negative

    def value(self, element: Element) -> Expr:
        task, score, constant = self.task, element["x"], self.reducer.constant
        if task.dtypes["out"] != task.dtypes["x"] and task.dtypes["out"].endswith("float16"):
            score = rounded(score, str(self.args.out.dtype))
        bias = element["bias"] if "bias" in task.dtypes else None
        if "scale" in task.scalars:
            # A plain product could be fused with the subtraction of the maximum, and then exceed it.
            fma = "fmaf" if self.dtype == "float32" else "fma"
            score = T.call_pure_extern(
                self.dtype, fma, score, self.args.scale, constant(0) if bias is None else bias
            )
        elif bias is not None:
            score = score + bias
        score = T.bind(score)
        if "mask" in task.dtypes:
            score = T.Select(element["mask"] == 0, constant(-math.inf), score)  # selecting also hides a NaN
        if task.causal:
            score = T.Select(element["causal"] > 0, constant(-math.inf), score)
        return T.bind(score)

    def conclude(self, row: Row, state: State) -> State:
        shift, total = self.reducer.shift(state[0]), state[1]
        empty_is_nan = not (self.task.causal or {"mask", "bias"} & set(self.task.dtypes))
        if self.log:
            return shift, self.reducer.log_sum(total, empty_is_nan)
        normaliser = self.reducer.normaliser(total, empty_is_nan)
        return shift, normaliser * row["factor"] if "factor" in self.task.dtypes else normaliser

    def rescaled(self, totals: State, share: State) -> State:
        return totals[0], totals[1] * self.reducer.weight(share[0], totals[0])

    def result(self, element: Element, totals: State) -> Expr:
        if self.log:  # in two steps, because a large shift would swallow the logarithm
            return T.bind(self.value(element) - totals[0]) - totals[1]
        if element.kept is not None:
            return element.kept * totals[1]
        return self.reducer.weight(self.value(element), totals[0]) * totals[1]


class SoftmaxBackward(Operation):
    """`x` is the forward result."""

    padding = 0.0

    def __init__(self, spec: RowKernel, args: Any) -> None:
        super().__init__(spec, args)
        self.reducer, self.log = Sum(self.dtype), self.task.op != "softmax_backward"

    def value(self, element: Element) -> Expr:
        return element["grad"] if self.log else element["grad"] * element["x"]

    def conclude(self, row: Row, state: State) -> State:
        return state

    def result(self, element: Element, totals: State) -> Expr:
        result, grad, pair = element["x"], element["grad"], MaxAndSum(self.dtype)
        zero = pair.constant(0)
        gradient = T.bind(
            grad - pair.weight(result, zero) * totals[0] if self.log else result * (grad - totals[0])
        )
        if self.task.op == "masked_log_softmax_backward":
            gradient = T.Select(result == pair.constant(-math.inf), zero, gradient)
        return gradient * self.args.scale if "scale" in self.task.scalars else gradient


_OPERATIONS: dict[str, type[Operation]] = {
    **dict.fromkeys(("softmax", "log_softmax"), Softmax),
    **dict.fromkeys(
        ("softmax_backward", "log_softmax_backward", "masked_log_softmax_backward"), SoftmaxBackward
    ),
    "cross_entropy": CrossEntropy,
    "cross_entropy_backward": CrossEntropyBackward,
}


def operation_for(spec: RowKernel, args: Any) -> Operation:
    return _OPERATIONS.get(spec.task.op, Reduction)(spec, args)
