"""States a call of a loss's op as an objective, and takes its derivatives by the op's names for tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.objective_op import gradients_along
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import Learned, Side, totals_dtype
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.programs.algebra import Algebra, Node
from fused_softmax.rows.programs.objective import Objective, Role, Source
from fused_softmax.rows.programs.program import Builder, Result
from fused_softmax.runtime.spec import Tensors, dtype_name

Arguments = dict[str, Any]


class Inputs:
    """Collects an objective's tensors and their sources, as a loss's formula asks for its inputs."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.algebra = Algebra(Builder())
        self.dim = arguments.get("dim", -1)  # of the classes. An op that has a linear layer has them last
        self.tensors: list[Tensor] = []
        self.roles: list[Role] = []
        self.sources: list[Source] = []
        self.indices: dict[str, list[int]] = {}  # among the tensors, of each argument that has derivatives

    def logits(self, name: str, side: Side = Side.MODEL) -> Node:
        """Returns the logits that the argument `name` is, or that the side's linear layer makes of it."""
        x = self.arguments[name]
        index = self._tensor(x.movedim(self.dim, -1), Role.ROWS, name)
        weight, bias = (side.named(each.value) for each in (Learned.WEIGHT, Learned.BIAS))
        if self.arguments.get(weight) is None:
            return self._input(Source(dtype_name(x.dtype), index))
        product = index, self._tensor(self.arguments[weight], Role.SHARED, weight)
        addend = None
        if self.arguments[bias] is not None:
            addend = self._tensor(self.arguments[bias], Role.SHARED, bias)
        return self._input(Source(dtype_name(self.arguments[side.named("compute")]), addend, (product,)))

    def as_it_is(self, x: Tensor, role: Role, name: str | None = None) -> Node:
        """Returns a value per row, or one per class that rows share. It has derivatives if it has a name."""
        source = Source(dtype_name(x.dtype), self._tensor(x, role, name))
        return self._input(source, has_columns=role is Role.SHARED)

    def _tensor(self, x: Tensor, role: Role, name: str | None) -> int:
        index = len(self.tensors)
        self.tensors.append(x)
        self.roles.append(role)
        if name is not None:
            self.indices.setdefault(name, []).append(index)
        return index

    def _input(self, source: Source, has_columns: bool = True) -> Node:
        self.sources.append(source)
        return self.algebra.input(len(self.sources) - 1, source.dtype, has_columns)


class RowLosses(NamedTuple):
    """What a loss's formula gives."""

    values: Sequence[Node]  # the op has several, such as a loss and an entropy, along a last dimension
    is_ignored: Tensor | None = None  # per row


Formula = Callable[[Inputs], RowLosses]


class LossObjective:
    """The sum of the rows' losses times the argument `factor`, which broadcasts to them, over `divisor`."""

    def __init__(self, formula: Formula, arguments: Arguments, divisor: Tensor | int = 1) -> None:
        inputs = Inputs(arguments)
        self._inputs = inputs
        self._losses = formula(inputs)
        self._divisor = divisor
        factors = self._as_tensors(FACTOR.name, arguments[FACTOR.name])
        first, *others = (
            inputs.as_it_is(factor, Role.FACTOR, FACTOR.name) * loss
            for factor, loss in zip(factors, self._losses.values, strict=True)
        )
        total = Result(sum(others, start=first).index, dtype_name(factors[0].dtype), has_columns=False)
        program = inputs.algebra.builder.finish([total])
        self._objective = Objective(program.encode(), tuple(inputs.sources), tuple(inputs.roles))

    def gradients_along(self, directions: Tensors, wanted: Sequence[str]) -> Tensors:
        """Returns the gradients, for the arguments `wanted`, of the derivative along `directions`."""
        indices = self._inputs.indices
        for name in (*directions, *wanted):
            if name not in indices:
                raise NotImplementedError(f"the loss has no derivative for {name}: pass {name}.detach()")
        by_index: dict[int, Tensor] = {}
        for name, x in directions.items():
            by_index.update(zip(indices[name], self._as_tensors(name, x), strict=True))
        needed = [index for name in wanted for index in indices[name]]
        results = gradients_along(self._objective, self._inputs.tensors, by_index, needed)
        grads = dict(zip(needed, results, strict=True))
        return {name: self._as_argument(name, [grads[index] for index in indices[name]]) for name in wanted}

    def _as_tensors(self, name: str, x: Tensor) -> Sequence[Tensor]:
        """Lays out an argument, or its direction, as the objective's tensors."""
        if name != FACTOR.name:
            return [x.movedim(self._inputs.dim, -1)]
        count = len(self._losses.values)
        rows = self._inputs.arguments[X.name].movedim(self._inputs.dim, -1).shape[:-1]
        factors = x.to(totals_dtype(x.dtype))
        if count == 1:
            factors = factors[..., None]
        return self._weighted(factors.expand(*rows, count)).split(1, dim=-1)

    def _as_argument(self, name: str, grads: list[Tensor]) -> Tensor:
        """The transpose of `_as_tensors`: returns an argument's gradient, from those of its tensors."""
        if name != FACTOR.name:
            return grads[0].movedim(-1, self._inputs.dim)
        of_factors = self._weighted(torch.cat(grads, dim=-1))
        if len(grads) == 1:
            of_factors = of_factors.squeeze(-1)
        return of_factors.sum_to_size(self._inputs.arguments[name].shape)

    def _weighted(self, per_row: Tensor) -> Tensor:
        is_ignored = self._losses.is_ignored
        if is_ignored is not None:
            per_row = per_row.masked_fill(is_ignored[..., None], 0)
        return per_row / self._divisor
