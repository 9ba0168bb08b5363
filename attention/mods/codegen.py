"""Emits the TileLang code of a traced mod for one score, and of its derivatives.

Each step is stored in a variable, which hides it from TileLang's simplifier: that one ignores NaN.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch
from tvm import tirx

from attention.mods.formulas import DERIVATIVES, FORMULAS, constant, is_real, real
from attention.mods.program import COMPARISONS, Step, decode
from attention.options import MAX_LENGTH
from attention.problem import captured_name
from fused_softmax.runtime.language.storage import widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_SCORE_STEP = 0  # a score_mod's first input
_ENDING_IN_A_PRODUCT = ("mul", "div", "sigmoid", "sin", "cos")

# Bounds on the operands' magnitudes -> a bound on an integer result's magnitude.
_BOUNDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("batch", "head", "query", "key"), lambda: MAX_LENGTH),
    **dict.fromkeys(("add", "sub"), operator.add),
    **dict.fromkeys(("neg", "abs", "cast", "maximum", "minimum", "where"), lambda *bounds: max(bounds)),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), lambda *bounds: 2 * max(bounds)),
    "mul": operator.mul,
    "fmod": min,
    "quotient": lambda dividend, _: dividend,
}


@dataclass(frozen=True)
class _Value:
    expr: Expr
    bound: float  # integers that provably fit are computed in 32 bits
    slopes: dict[int, Expr]  # derivatives, by the number of the input's step
    element: Expr | None  # for a load, its index in the flattened tensor


class Evaluation:
    """A mod's result. A bad index or an integer divisor of 0 sets `out_of_bounds`.

    Given `learned`, which numbers some captured tensors or none, it also finds the derivatives: `slope` with
    respect to the score, and `load_slopes`, an element and a slope for each load from those tensors.
    Elements count through the learned tensors laid end to end.
    """

    def __init__(
        self, program: str, args: Any, inputs: Mapping[str, Expr], learned: Collection[int] | None = None
    ) -> None:
        self._args = args
        self._inputs = inputs
        self.out_of_bounds: Expr = 0
        starts = self._starts(learned or ())
        values: list[_Value] = []
        elements: dict[int, Expr] = {}
        for number, step in enumerate(decode(program)):
            value = self._evaluate(step, [values[each] for each in step.operands])
            if step.op == "load" and step.value in starts:
                elements[number] = starts[int(step.value)] + value.element
                value.slopes[number] = real(1)
            elif step.op == "score" and learned is not None:
                value.slopes[number] = real(1)
            values.append(value)
        self.result = values[-1].expr
        slopes = values[-1].slopes
        self.slope = slopes.get(_SCORE_STEP, real(0))
        self.load_slopes = {number: (at, slopes.get(number, real(0))) for number, at in elements.items()}

    def _captured(self, number: float) -> Buffer:
        return getattr(self._args, captured_name(int(number)))

    def _starts(self, learned: Collection[int]) -> dict[int, Expr]:
        """Returns where each learned tensor starts, with all of them end to end."""
        starts = {}
        start = 0
        for number in learned:
            starts[number] = start
            start = start + math.prod(self._captured(number).shape)
        return starts

    def _evaluate(self, step: Step, operands: list[_Value]) -> _Value:
        dtype = getattr(torch, step.dtype)
        bound = _bound(step, operands)
        held = _held_dtype(step, bound)
        exprs = [operand.expr for operand in operands]
        if len(set(step.operands)) < len(exprs):  # x == x would become true, and x - x 0
            exprs = list(map(settled, exprs))
        element = None
        if step.op == "constant":
            result = (
                constant(step.value, held) if dtype.is_floating_point else tirx.const(step.value, "int64")
            )
        elif step.op == "load":
            result, element = self._load(self._captured(step.value), exprs, held)
        elif not operands:
            result = self._inputs[step.op]
        else:
            result = self._operate(step.op, exprs, held)

        if dtype == torch.bool and step.op not in COMPARISONS:
            result = FORMULAS["ne"](result, T.cast(0, result.dtype))
        elif dtype.itemsize < 4 and dtype != torch.bool:  # it wraps around as the narrow type would
            result = settled(T.cast(result, step.dtype))
        result = settled(T.cast(result, held))
        slopes = _slopes(step.op, result, operands) if dtype.is_floating_point else {}
        return _Value(result, bound, slopes, element)

    def _operate(self, op: str, operands: list[Expr], held: str) -> Expr:
        if op != "cast" and not is_real(operands[-1]):
            is_wide = "shift" in op or "int64" in (held, *(operand.dtype for operand in operands))
            operands = [T.cast(operand, "int64" if is_wide else "int32") for operand in operands]
        gives_float = "float" in held
        if op in ("quotient", "fmod") and not gives_float:
            return self._divide(op, *operands)
        result = FORMULAS[op](*operands)
        return unfused(result, self._args) if gives_float and op in _ENDING_IN_A_PRODUCT else result

    def _load(self, tensor: Buffer, indices: list[Expr], held: str) -> tuple[Expr, Expr]:
        """Returns an element, and its index in the flattened tensor. A bad index reads index 0 instead."""
        safe = []
        element = 0
        for index, size in zip(indices, tensor.shape, strict=False):
            index = settled(index + T.cast(index < 0, "int32") * size)  # a negative one counts from the end
            unsigned = f"u{index.dtype}"
            within = settled(T.cast(T.cast(index, unsigned) < T.cast(size, unsigned), "int32"))
            self.out_of_bounds = settled(self.out_of_bounds | (1 - within))
            safe.append(settled(T.cast(index, "int32") & -within))
            element = element * size + safe[-1]
        value = tensor[tuple(safe or [0])]
        return (widened(value, held) if "float" in held else value), element

    def _divide(self, op: str, dividend: Expr, divisor: Expr) -> Expr:
        """Integer division that cannot trap, as a CPU would on x / 0 and on INT_MIN / -1."""
        self.out_of_bounds = settled(self.out_of_bounds | T.cast(divisor == 0, "int32"))
        safe = settled(T.Select(T.Or(divisor == 0, divisor == -1), T.cast(1, divisor.dtype), divisor))
        if op == "fmod":
            return T.truncmod(dividend, safe)
        return T.Select(divisor == -1, -dividend, T.truncdiv(dividend, safe))


def unfused(product: Expr, args: Any) -> Expr:
    """Rounds a product now. A compiler might fuse it with a later sum in one kernel and not in another.

    Adding a run-time -0 changes no value, whether it is fused or not.
    """
    return settled(product + T.cast(args.minus_zero, product.dtype))


def _held_dtype(step: Step, bound: float) -> str:
    """Returns the type of the variable that holds a step's result."""
    if getattr(torch, step.dtype).is_floating_point:
        return step.dtype
    return "int32" if bound <= torch.iinfo(torch.int32).max else "int64"


def _bound(step: Step, operands: list[_Value]) -> float:
    """Returns a bound on the magnitude of a step's result."""
    dtype = getattr(torch, step.dtype)
    if dtype.is_floating_point:
        return math.inf
    if dtype == torch.bool:
        return 1
    if step.op == "constant":
        return abs(step.value)
    if dtype.itemsize < 4:
        return 2**16  # beyond any integer of 8 or 16 bits
    bound = _BOUNDS[step.op](*(operand.bound for operand in operands)) if step.op in _BOUNDS else math.inf
    return min(bound, torch.iinfo(dtype).max)


def _slopes(op: str, result: Expr, operands: list[_Value]) -> dict[int, Expr]:
    """A step's derivatives, in float32. An input with no effect has none, as 0 times infinity is NaN."""
    inputs = sorted({number for operand in operands for number in operand.slopes})
    if not inputs or op not in (*DERIVATIVES, "where"):
        return {}
    if op == "where":
        condition, *branches = operands
        return {
            n: settled(FORMULAS[op](condition.expr, *(x.slopes.get(n, real(0)) for x in branches)))
            for n in inputs
        }
    exprs = [result, *(operand.expr for operand in operands)]
    factors = DERIVATIVES[op](*(T.cast(expr, "float32") for expr in exprs))
    pairs = list(zip(factors, (operand.slopes for operand in operands), strict=True))
    return {n: settled(sum(factor * slopes[n] for factor, slopes in pairs if n in slopes)) for n in inputs}
