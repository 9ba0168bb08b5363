"""Differentiates a program in forward mode. The result is a program too, so it has derivatives of its own."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.steps import Step
from fused_softmax.rows.programs.algebra import Algebra, Node
from fused_softmax.rows.programs.program import INPUTS, Builder, decode, is_real

# The `value` of a "detach" that stands for `torch.no_grad`. In PyTorch, that stops only gradients.
KEEPS_TANGENT = 1


class Tangent(NamedTuple):
    """A program that takes the function's inputs and then their tangents, and likewise gives its results."""

    program: str
    results: tuple[int, ...]  # whose tangents it returns. The others' are zero


@functools.lru_cache(maxsize=256)
def tangent_of(program: str, input_count: int, given: tuple[int, ...]) -> Tangent:
    """Differentiates every result along the tangents of the inputs `given`."""
    primal = decode(program)
    algebra = Algebra(Builder(primal.steps))
    tangents = append_tangents(algebra, {index: input_count + offset for offset, index in enumerate(given)})
    of_results = {
        number: result._replace(step=tangents[result.step].index)
        for number, result in enumerate(primal.results)
        if result.step in tangents
    }
    extended = algebra.builder.finish([*primal.results, *of_results.values()])
    return Tangent(extended.encode(), tuple(of_results))


def append_tangents(algebra: Algebra, given: Mapping[int, int]) -> dict[int, Node]:
    """Appends each step's tangent, and returns those that are not 0, by their steps.

    `given` maps an input to the new input that is its tangent.
    """
    tangents: dict[int, Node] = {}
    for index, step in enumerate(tuple(algebra.builder.steps)):
        if step.op in INPUTS and step.value in given:
            tangents[index] = algebra.input(given[int(step.value)], step.dtype, step.op == "input")
        elif _passes_tangents(step) and any(each in tangents for each in step.operands):
            operands = [Node(algebra, each) for each in step.operands]
            of_operands = [tangents.get(each) for each in step.operands]
            tangents[index] = _tangent(algebra, step.op, Node(algebra, index), operands, of_operands)
    return tangents


def softmax_tangent(m: Algebra, probabilities: Node, t: Node, is_log: bool) -> Node:
    """Returns the tangent of a softmax or of its logarithm, from that of the scores."""
    centred = t - m.sum(probabilities * t)
    return centred if is_log else probabilities * centred


def _passes_tangents(step: Step) -> bool:
    if step.op == "detach":
        return step.value == KEEPS_TANGENT
    return is_real(step) and step.op not in ("floor", "round")


def _tangent(m: Algebra, op: str, y: Node, operands: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
    """Returns the tangent of the result `y`. An operand without one adds no term, not even 0 * inf."""
    if op == "where":
        yes, no = (0 if each is None else each for each in tangents[1:])
        return m.where(operands[0], yes, no)
    if op == "div":  # 1 / x could overflow where the quotient does not
        return _combined(tangents, (1, -y)) / operands[1]
    if op in DERIVATIVES and op != "log":
        return _combined(tangents, DERIVATIVES[op](m, y, *operands))

    x, t = operands[0], tangents[0]
    assert t is not None  # any other operand is an index
    match op:
        case "log":
            return t / x
        case "detach":
            return Node(m, m.builder.add(op, "float32", t.index, value=KEEPS_TANGENT))
        case "sum" | "gather" | "scatter":
            return m.apply(op, t, *operands[1:])
        case "amax" | "amin":
            is_extreme = m.apply("cast", x == y)
            return m.sum(is_extreme * t) / m.sum(is_extreme)
        case "var":
            return 2 * m.sum((x - m.sum(x) / m.count()) * t) / m.count()
        case "logsumexp":
            return m.sum(m.apply("softmax", x) * t)
        case "softmax" | "log_softmax":
            return softmax_tangent(m, m.apply("softmax", x), t, is_log=op == "log_softmax")
    raise NotImplementedError(f"a fused function's {op} has no forward mode: detach its operand")


def _combined(tangents: Sequence[Node | None], slopes: Sequence[Node | float]) -> Node:
    terms = [t * slope for t, slope in zip(tangents, slopes, strict=True) if t is not None]
    return functools.reduce(operator.add, terms)
