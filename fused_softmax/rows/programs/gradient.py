"""Differentiates a program in reverse mode. The gradient is a program too, so it has one of its own.

It recomputes what it needs from the inputs, which are all that a call saves. Where a formula has several
forms, it has PyTorch's, so that it gives NaN and infinity in the same places.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.steps import Step
from fused_softmax.rows.programs.algebra import Algebra, Node
from fused_softmax.rows.programs.program import INPUTS, REDUCTIONS, Builder, Result, decode, is_real

_WITHOUT_GRADIENT = ("detach", "floor", "round")


class Gradient(NamedTuple):
    """A gradient's program. It takes the function's inputs, and then the gradients of its results."""

    program: str
    inputs: tuple[int, ...]  # whose gradients it returns. The others' are zero


@functools.lru_cache(maxsize=256)
def gradient_of(program: str, input_count: int, wanted: tuple[int, ...], given: tuple[int, ...]) -> Gradient:
    """Differentiates the results `given`, which have gradients, by the inputs `wanted`.

    Each gradient that it returns has all the rows. The caller sums those of an input that they share.
    """
    forward = decode(program)
    backward = Backward(Builder(forward.steps), wanted)
    for offset, number in enumerate(given):
        result = forward.results[number]
        grad = backward.input(input_count + offset, result.dtype, result.has_columns)
        backward.accumulate(result.step, grad, is_per_element=result.has_columns)
    return backward.finish(backward.run())


class Backward(Algebra):
    """Appends the steps of gradients to the program in `builder`, for its inputs `wanted`."""

    def __init__(self, builder: Builder, wanted: Sequence[int]) -> None:
        super().__init__(builder)
        self._forward = tuple(builder.steps)
        self._grads: dict[int, Node] = {}  # by the step that each is the gradient of
        self._needs_grad: list[bool] = []
        for step in self._forward:
            is_wanted = step.op in INPUTS and step.value in wanted
            follows = step.op not in _WITHOUT_GRADIENT and any(
                self._needs_grad[each] for each in step.operands
            )
            self._needs_grad.append(is_real(step) and (is_wanted or follows))

    def run(self) -> dict[Step, Node]:
        """Takes what has been accumulated back to the inputs. Returns each one's gradient, unless it is 0."""
        of_inputs = {}
        for index, step in reversed(list(enumerate(self._forward))):
            if index not in self._grads:
                continue
            if step.op in INPUTS:
                of_inputs[step] = self._grads[index]
            else:
                self._propagate(index)
        return of_inputs

    def finish(self, of_inputs: dict[Step, Node]) -> Gradient:
        """Returns the program whose results are these gradients."""
        results = []
        for step, grad in of_inputs.items():
            # Sums over many rows may follow, so one value per row is not rounded to 16 bits yet.
            is_narrow_row = step.op == "row_input" and step.dtype.endswith("float16")
            results.append(Result(grad.index, "float32" if is_narrow_row else step.dtype, step.op == "input"))
        return Gradient(self.builder.finish(results).encode(), tuple(int(step.value) for step in of_inputs))

    def accumulate(self, index: int, grad: Node, is_per_element: bool) -> None:
        """Adds to a step's gradient. A value per row gets the sum of what its elements contribute."""
        if not self._needs_grad[index]:
            return
        if is_per_element and not self.builder.has_columns[index]:
            grad = self.sum(grad)
        self._grads[index] = self._grads[index] + grad if index in self._grads else grad

    def _propagate(self, index: int) -> None:
        """Hands a step's gradient, which is complete, on to its operands."""
        step = self.builder.steps[index]
        operands = [Node(self, each) for each in step.operands]
        grads = self._operand_grads(step.op, Node(self, index), self._grads[index], operands)
        if step.op == "scatter":
            is_per_element = False
        else:
            is_per_element = self.builder.has_columns[index] or step.op in (*REDUCTIONS, "gather")
        for operand, grad in zip(step.operands, grads, strict=False):
            if grad is not None:
                self.accumulate(operand, grad, is_per_element)

    def _operand_grads(self, op: str, y: Node, g: Node, operands: list[Node]) -> Sequence[Node | None]:
        """Returns the operands' gradients, from the result `y` and its gradient `g`."""
        x = operands[0]
        match op:
            case "where":
                return None, self.where(x, g, 0), self.where(x, 0, g)
            case "log":  # 1 / x could overflow where the quotient does not
                return (g / x,)
            case "div":
                return g / operands[1], -g * (y / operands[1])
            case "sum":
                return (g,)
            case "amax" | "amin":
                is_extreme = self.apply("cast", x == y)
                return (g / self.sum(is_extreme) * is_extreme,)
            case "var":
                count = self.count()
                return (2 * g / count * (x - self.sum(x) / count),)
            case "logsumexp":
                return (g * self.apply("exp", x - y),)
            case "softmax":
                return (y * (g - self.sum(g * y)),)
            case "log_softmax":
                return (g - self.apply("softmax", x) * self.sum(g),)
            case "gather":  # a GPU cannot raise for a bad index
                is_in_row = Node(self, self.builder.is_in_row(operands[1].index))
                return (self.apply("scatter", self.where(is_in_row, g, math.nan), operands[1]),)
            case "scatter":
                return (self.apply("gather", g, operands[1]),)
        return [g * slope for slope in DERIVATIVES[op](self, y, *operands)]

    def sum(self, elements: Node) -> Node:
        """Sums over each row. What is scattered is its own sum, which saves a loss's gradient a pass."""
        step = self.builder.steps[elements.index]
        operands = [Node(self, each) for each in step.operands]
        if step.op == "scatter":
            return operands[0]
        if step.op == "add" and any(self.builder.steps[each].op == "scatter" for each in step.operands):
            return self.sum(operands[0]) + self.sum(operands[1])
        return super().sum(elements)
