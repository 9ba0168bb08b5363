"""Differentiates a program in reverse mode. The gradient is a program too, so it has one of its own.

It recomputes what it needs from the inputs, which are all that a call saves. Where a formula has several
forms, it has PyTorch's, so that it gives NaN and infinity in the same places.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fused_softmax.formulas.derivatives import DERIVATIVES
from fused_softmax.formulas.steps import COMPARISONS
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
    algebra = _Algebra(Builder(forward.steps), wanted)
    for offset, number in enumerate(given):
        result = forward.results[number]
        kind = "input" if result.has_columns else "row_input"
        grad = _Node(algebra, algebra.builder.add(kind, result.dtype, value=input_count + offset))
        algebra.accumulate(result.step, grad, is_per_element=result.has_columns)

    results = {}
    for index in reversed(range(len(forward.steps))):
        step = forward.steps[index]
        if index not in algebra.grads:
            continue
        if step.op in INPUTS:
            # Sums over many rows may follow, so one value per row is not rounded to 16 bits yet.
            is_narrow_row = step.op == "row_input" and step.dtype.endswith("float16")
            dtype = "float32" if is_narrow_row else step.dtype
            results[int(step.value)] = Result(algebra.grads[index].index, dtype, step.op == "input")
        else:
            algebra.propagate(index)
    return Gradient(algebra.builder.finish(list(results.values())).encode(), tuple(results))


@dataclass(frozen=True, eq=False)
class _Node:
    """A step, with Python's operators, which append further steps."""

    algebra: "_Algebra"
    index: int

    def __add__(self, other: "_Operand") -> "_Node":
        return self.algebra.apply("add", self, other)

    def __sub__(self, other: "_Operand") -> "_Node":
        return self.algebra.apply("sub", self, other)

    def __rsub__(self, other: float) -> "_Node":
        return self.algebra.apply("sub", other, self)

    def __mul__(self, other: "_Operand") -> "_Node":
        if isinstance(other, int) and abs(other) == 1:
            return self if other == 1 else -self
        return self.algebra.apply("mul", self, other)

    def __truediv__(self, other: "_Operand") -> "_Node":
        return self.algebra.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "_Node":
        return self.algebra.apply("div", other, self)

    def __neg__(self) -> "_Node":
        return self.algebra.apply("neg", self)

    def __gt__(self, other: "_Operand") -> "_Node":
        return self.algebra.apply("gt", self, other)

    def __eq__(self, other: "_Operand") -> "_Node":  # type: ignore[override]
        return self.algebra.apply("eq", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


_Operand = _Node | float


class _Algebra:
    """Appends the steps of gradients to a program. All are float32: its widest float decides a kernel's."""

    def __init__(self, builder: Builder, wanted: Sequence[int]) -> None:
        self.builder = builder
        self.grads: dict[int, _Node] = {}  # by the step that each is the gradient of
        self._needs_grad: list[bool] = []
        for step in builder.steps:
            is_wanted = step.op in INPUTS and step.value in wanted
            follows = step.op not in _WITHOUT_GRADIENT and any(
                self._needs_grad[each] for each in step.operands
            )
            self._needs_grad.append(is_real(step) and (is_wanted or follows))

    def real(self, number: float) -> _Node:
        return _Node(self, self.builder.add("constant", "float32", value=float(number)))

    def where(self, condition: _Node, yes: _Operand, no: _Operand) -> _Node:
        return self.apply("where", condition, yes, no)

    def apply(self, op: str, *operands: _Operand) -> _Node:
        indices = [(each if isinstance(each, _Node) else self.real(each)).index for each in operands]
        return _Node(self, self.builder.add(op, "bool" if op in COMPARISONS else "float32", *indices))

    def accumulate(self, index: int, grad: _Node, is_per_element: bool) -> None:
        """Adds to a step's gradient. A value per row gets the sum of what its elements contribute."""
        if not self._needs_grad[index]:
            return
        if is_per_element and not self.builder.has_columns[index]:
            grad = self._sum(grad)
        self.grads[index] = self.grads[index] + grad if index in self.grads else grad

    def propagate(self, index: int) -> None:
        """Hands a step's gradient, which is complete, on to its operands."""
        step = self.builder.steps[index]
        operands = [_Node(self, each) for each in step.operands]
        grads = self._operand_grads(step.op, _Node(self, index), self.grads[index], operands)
        if step.op == "scatter":
            is_per_element = False
        else:
            is_per_element = self.builder.has_columns[index] or step.op in (*REDUCTIONS, "gather")
        for operand, grad in zip(step.operands, grads, strict=False):
            if grad is not None:
                self.accumulate(operand, grad, is_per_element)

    def _operand_grads(self, op: str, y: _Node, g: _Node, operands: list[_Node]) -> Sequence[_Node | None]:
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
                return (g / self._sum(is_extreme) * is_extreme,)
            case "var":
                count = self.apply("cast", _Node(self, self.builder.add("count", "int64")))
                return (2 * g / count * (x - self._sum(x) / count),)
            case "logsumexp":
                return (g * self.apply("exp", x - y),)
            case "softmax":
                return (y * (g - self._sum(g * y)),)
            case "log_softmax":
                return (g - self.apply("softmax", x) * self._sum(g),)
            case "gather":  # a GPU cannot raise for a bad index
                is_in_row = _Node(self, self.builder.is_in_row(operands[1].index))
                return (self.apply("scatter", self.where(is_in_row, g, math.nan), operands[1]),)
            case "scatter":
                return (self.apply("gather", g, operands[1]),)
        return [g * slope for slope in DERIVATIVES[op](self, y, *operands)]

    def _sum(self, elements: _Node) -> _Node:
        """Sums over each row. What is scattered is its own sum, which saves a loss's gradient a pass."""
        step = self.builder.steps[elements.index]
        operands = [_Node(self, each) for each in step.operands]
        if step.op == "scatter":
            return operands[0]
        if step.op == "add" and any(self.builder.steps[each].op == "scatter" for each in step.operands):
            return self._sum(operands[0]) + self._sum(operands[1])
        return self.apply("sum", elements)
