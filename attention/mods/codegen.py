"""Emits the TileLang code of a traced mod for one score, and of its derivatives."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tilelang.language as T

from attention.mods.program import decode
from attention.options import MAX_LENGTH
from attention.problem import learnable_name
from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.dual import Dual, Duals, Expressions
from fused_softmax.formulas.evaluator import Evaluator, Value
from fused_softmax.formulas.expressions import real
from fused_softmax.formulas.steps import Step
from fused_softmax.runtime.language.storage import widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_SCORE_STEP = 0  # a score_mod's first input
_ALONG = -1  # among slopes, stands for no step but a direction

Slopes = dict[int, Any]  # a step's derivatives, by the index of the input's step: expressions, or `Dual`s


class Hoisted(NamedTuple):
    """The steps that have been computed ahead for several scores, as one of those scores sees them."""

    steps: Collection[int] = ()
    values: Mapping[int, Value] = {}  # of those that the other steps use
    elements: Mapping[int, Expr] = {}  # of those that load from a learned tensor
    out_of_bounds: Expr = 0

    def joined(self, other: "Hoisted") -> "Hoisted":
        return Hoisted(
            steps={*self.steps, *other.steps},
            values={**self.values, **other.values},
            elements={**self.elements, **other.elements},
            out_of_bounds=self.out_of_bounds | other.out_of_bounds,
        )


class Evaluation(Evaluator):
    """A mod's result. A bad index or an integer divisor of 0 sets `out_of_bounds`.

    Given `learned`, which numbers some captured tensors or none, it also finds the derivatives: `slope` with
    respect to the score, and `load_slopes`, an element and a slope for each load from those tensors.
    Elements count through the learned tensors laid end to end.

    It emits the steps that are not `hoisted`, or `only` some of them, and then it has no result.
    """

    def __init__(
        self,
        program: str,
        args: Any,
        inputs: Mapping[str, Expr],
        learned: Collection[int] | None = None,
        hoisted: Hoisted | None = None,
        only: Collection[int] | None = None,
    ) -> None:
        super().__init__(args)
        hoisted = hoisted or Hoisted()
        self.out_of_bounds = hoisted.out_of_bounds
        starts = self._starts(learned or ())
        self._steps = decode(program)
        self.values = dict(hoisted.values)
        self.elements = dict(hoisted.elements)
        self._slopes: dict[int, Slopes] = defaultdict(dict)
        if learned:
            self._slopes.update({number: {number: real(1)} for number in self.elements})
        wanted = range(len(self._steps)) if only is None else sorted(only)
        self._emitted = [number for number in wanted if number not in hoisted.steps]
        for number in self._emitted:
            step = self._steps[number]
            operands = [self.values[each] for each in step.operands]
            if step.op in inputs:
                value = self.take(step, inputs[step.op], math.inf if step.op == "score" else MAX_LENGTH)
                own = {number: real(1)} if step.op == "score" and learned is not None else {}
            elif step.op == "load":
                loaded, element = self._load(step, operands)
                value = self.take(step, loaded)
                own = {}
                if step.value in starts:
                    self.elements[number] = starts[int(step.value)] + element
                    own = {number: real(1)}
            else:
                value = self.evaluate(step, operands)
                own = _first_order(step, value, operands, [self._slopes[each] for each in step.operands])
            self.values[number] = value
            self._slopes[number] = own

    @property
    def result(self) -> Expr:
        return self.values[self._last].expr

    @property
    def may_fail(self) -> bool:
        """Whether it has a load, or a division by what may be 0."""
        return not isinstance(self.out_of_bounds, int)

    @property
    def slope(self) -> Expr:
        return self._slopes[self._last].get(_SCORE_STEP, real(0))

    @property
    def load_slopes(self) -> dict[int, tuple[Expr, Expr]]:
        return {n: (at, self._slopes[self._last].get(n, real(0))) for n, at in self.elements.items()}

    def dual_slopes(self, score_tangent: Expr, load_tangents: Mapping[int, Expr]) -> tuple[Dual, Slopes]:
        """Returns `slope` and the loads' slopes with their tangents, from those of the score and loads."""
        given = {_SCORE_STEP: score_tangent, **load_tangents}
        # The tangents are slopes with respect to the distance along the given ones.
        tangents: dict[int, Slopes] = defaultdict(dict, {n: {_ALONG: given[n]} for n in given})
        slopes: dict[int, Slopes] = defaultdict(dict, {n: {n: Dual.of(1)} for n in given})
        for number in self._emitted:
            if number in given:
                continue
            step = self._steps[number]
            values = [self.values[each] for each in (number, *step.operands)]
            tangents[number] = _first_order(step, values[0], values[1:], [tangents[i] for i in step.operands])
            duals = [
                Dual(T.cast(self.values[each].expr, "float32"), tangents[each].get(_ALONG))
                for each in (number, *step.operands)
            ]
            slopes[number] = _slopes(Duals(), step, values[1:], duals, [slopes[i] for i in step.operands])
        of_result = {number: slopes[self._last].get(number, Dual.of(0)) for number in given}
        return of_result.pop(_SCORE_STEP), of_result

    @property
    def _last(self) -> int:
        return len(self._steps) - 1

    def _captured(self, number: float) -> Buffer:
        return getattr(self._args, learnable_name(int(number)))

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


def _first_order(
    step: Step, result: Value, operands: Sequence[Value], of_operands: Sequence[Slopes]
) -> Slopes:
    reals = [T.cast(value.expr, "float32") for value in (result, *operands)]
    return _slopes(Expressions(), step, operands, reals, of_operands)


def _slopes(
    algebra: Expressions,
    step: Step,
    operands: Sequence[Value],
    reals: Sequence[Any],
    of_operands: Sequence[Slopes],
) -> Slopes:
    """A step's derivatives, in float32. An input with no effect has none, as 0 times infinity is NaN.

    `reals` are its result and its operands, as values of the `algebra`.
    """
    inputs = sorted({number for slopes in of_operands for number in slopes})
    if not inputs or "float" not in step.dtype or step.op not in (*DERIVATIVES, "where"):
        return {}
    if step.op == "where":
        condition = operands[0].expr != 0
        branches = {n: [slopes.get(n, algebra.real(0)) for slopes in of_operands[1:]] for n in inputs}
        return {n: algebra.settled(algebra.where(condition, *branches[n])) for n in inputs}
    pairs = list(zip(DERIVATIVES[step.op](algebra, *reals), of_operands, strict=True))
    return {
        n: algebra.settled(sum(factor * slopes[n] for factor, slopes in pairs if n in slopes)) for n in inputs
    }
