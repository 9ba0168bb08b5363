"""A loss as one number, whose gradients are all its derivatives.

An *objective* is the sum over the rows of a program's result: each row's loss times a *factor*. The program's
inputs are tensors, or logits that a linear layer makes of them.

    the gradient for the factors                        is each row's loss
    the gradient for the other tensors                  is what a backward pass gives for these factors
    the derivative along some tensors' directions       is an objective again: `along`

So the gradient of `along` for the factors is the loss's tangent. For the other tensors it is a Hessian-vector
product, which serves both modes, because a Hessian is symmetric. Repeating the step gives any higher order.
"""

import functools
import json
import operator
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from fused_softmax.rows.programs.algebra import Algebra
from fused_softmax.rows.programs.gradient import Backward, Gradient
from fused_softmax.rows.programs.program import Builder, decode
from fused_softmax.rows.programs.tangent import append_tangents


class Role(str, Enum):
    """What one of an objective's tensors holds. Exported programs store the values."""

    ROWS = "rows"  # (*rows, n): logits, hidden states or targets
    FACTOR = "factor"  # (*rows, 1): each term of the program is linear in one of these
    SHARED = "shared"  # by all rows: a layer's weight or bias, or the classes' weights


class Source(NamedTuple):
    """One of the program's inputs: `addend` plus the sum of `x @ weight.T` over `products`.

    Those are the indices of tensors. Any tensor is the addend of at most one source.
    """

    dtype: str
    addend: int | None
    products: tuple[tuple[int, int], ...] = ()

    @property
    def tensors(self) -> set[int]:
        multiplied = {index for product in self.products for index in product}
        return multiplied if self.addend is None else multiplied | {self.addend}

    def along(self, directions: Mapping[int, int]) -> "Source":
        """Returns the source of this one's tangent. `directions` maps a tensor to its own."""
        products = [(directions[x], weight) for x, weight in self.products if x in directions]
        products += [(x, directions[weight]) for x, weight in self.products if weight in directions]
        addend = None if self.addend is None else directions.get(self.addend)
        return Source(self.dtype, addend, tuple(products))


class Objective(NamedTuple):
    """It passes through its op as JSON, which exported programs store."""

    program: str  # has one result, with a value per row
    sources: tuple[Source, ...]  # of the program's inputs
    roles: tuple[Role, ...]  # of the tensors

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def tensors_that_are(self, role: Role) -> list[int]:
        return [index for index, each in enumerate(self.roles) if each is role]


@functools.lru_cache(maxsize=256)
def decode_objective(text: str) -> Objective:
    program, sources, roles = json.loads(text)
    return Objective(
        program,
        tuple(Source(dtype, addend, tuple(map(tuple, products))) for dtype, addend, products in sources),
        tuple(map(Role, roles)),
    )


@functools.lru_cache(maxsize=256)
def along(objective: Objective, given: tuple[int, ...]) -> Objective:
    """Returns the derivative along directions of the tensors `given`. Those are its last tensors."""
    directions = {index: len(objective.roles) + offset for offset, index in enumerate(given)}
    sources = list(objective.sources)
    of_inputs = {}
    for index, source in enumerate(objective.sources):
        if source.tensors & directions.keys():
            of_inputs[index] = len(sources)
            sources.append(source.along(directions))

    program = decode(objective.program)
    (result,) = program.results
    algebra = Algebra(Builder(program.steps))
    tangent = append_tangents(algebra, of_inputs).get(result.step, algebra.real(0))
    derivative = algebra.builder.finish([result._replace(step=tangent.index)])
    roles = objective.roles + tuple(objective.roles[index] for index in given)
    return Objective(derivative.encode(), tuple(sources), roles)


@functools.lru_cache(maxsize=256)
def gradient_of_inputs(objective: Objective, wanted: tuple[int, ...]) -> Gradient:
    """Returns the program for the gradients of those of its inputs that are made of the tensors `wanted`."""
    program = decode(objective.program)
    inputs = [index for index, source in enumerate(objective.sources) if source.tensors & set(wanted)]
    backward = Backward(Builder(program.steps), inputs)
    backward.accumulate(program.results[0].step, backward.real(1), is_per_element=False)
    grads = backward.run()

    # A row whose factors are all 0 adds nothing to the other tensors' gradients, even if it holds a NaN.
    factors = {
        index: backward.input(index, source.dtype, has_columns=False)
        for index, source in enumerate(objective.sources)
        if source.addend in objective.tensors_that_are(Role.FACTOR)
    }
    is_dropped = functools.reduce(operator.add, [backward.apply("abs", x) for x in factors.values()]) == 0
    for step, grad in grads.items():
        if step.value not in factors:
            grads[step] = backward.where(is_dropped, 0, grad)
    return backward.finish(grads)
