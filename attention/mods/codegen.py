"""Emits the TileLang code of a traced mod for one score, and of its derivatives."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tilelang.language as T

from attention.mods.program import decode
from attention.options import MAX_LENGTH
from attention.problem import captured_name
from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.evaluator import Evaluator, Value
from fused_softmax.formulas.expressions import FORMULAS, real
from fused_softmax.formulas.steps import Step
from fused_softmax.runtime.language.storage import widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_SCORE_STEP = 0  # a score_mod's first input

Slopes = dict[int, Expr]  # a step's derivatives, by the index of the input's step


class Evaluation(Evaluator):
    """A mod's result. A bad index or an integer divisor of 0 sets `out_of_bounds`.

    Given `learned`, which numbers some captured tensors or none, it also finds the derivatives: `slope` with
    respect to the score, and `load_slopes`, an element and a slope for each load from those tensors.
    Elements count through the learned tensors laid end to end.
    """

    def __init__(
        self, program: str, args: Any, inputs: Mapping[str, Expr], learned: Collection[int] | None = None
    ) -> None:
        super().__init__(args)
        starts = self._starts(learned or ())
        values: list[Value] = []
        slopes: list[Slopes] = []
        elements: dict[int, Expr] = {}
        for number, step in enumerate(decode(program)):
            operands = [values[each] for each in step.operands]
            if step.op in inputs:
                value = self.take(step, inputs[step.op], math.inf if step.op == "score" else MAX_LENGTH)
                own = {number: real(1)} if step.op == "score" and learned is not None else {}
            elif step.op == "load":
                loaded, element = self._load(step, operands)
                value = self.take(step, loaded)
                own = {}
                if step.value in starts:
                    elements[number] = starts[int(step.value)] + element
                    own = {number: real(1)}
            else:
                value = self.evaluate(step, operands)
                own = _slopes(step, value, operands, [slopes[each] for each in step.operands])
            values.append(value)
            slopes.append(own)
        self.result = values[-1].expr
        self.slope = slopes[-1].get(_SCORE_STEP, real(0))
        self.load_slopes = {number: (at, slopes[-1].get(number, real(0))) for number, at in elements.items()}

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

    def _load(self, step: Step, operands: Sequence[Value]) -> tuple[Expr, Expr]:
        """Returns an element, and its index in the flattened tensor. A bad index reads index 0 instead."""
        tensor = self._captured(step.value)
        indices = [operand.expr for operand in operands]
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
        return (widened(value, step.dtype) if "float" in step.dtype else value), element


class _Expressions:
    """The `Algebra` of float32 expressions."""

    def real(self, number: float) -> Expr:
        return real(number)

    def where(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        return T.Select(condition, yes, no)

    def apply(self, op: str, *operands: Expr) -> Expr:
        return FORMULAS[op](*operands)


def _slopes(step: Step, result: Value, operands: Sequence[Value], of_operands: Sequence[Slopes]) -> Slopes:
    """A step's derivatives, in float32. An input with no effect has none, as 0 times infinity is NaN."""
    inputs = sorted({number for slopes in of_operands for number in slopes})
    if not inputs or "float" not in step.dtype or step.op not in (*DERIVATIVES, "where"):
        return {}
    if step.op == "where":
        condition = operands[0].expr
        return {
            n: settled(FORMULAS["where"](condition, *(slopes.get(n, real(0)) for slopes in of_operands[1:])))
            for n in inputs
        }
    exprs = [T.cast(value.expr, "float32") for value in (result, *operands)]
    pairs = list(zip(DERIVATIVES[step.op](_Expressions(), *exprs), of_operands, strict=True))
    return {n: settled(sum(factor * slopes[n] for factor, slopes in pairs if n in slopes)) for n in inputs}
