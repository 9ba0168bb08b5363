"""The plan of an objective's gradients: a fused kernel, on blocks of rows if linear layers make its logits.

As in logit_blocks.py, the products are PyTorch's, and their `out` keeps autocast away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import totals_dtype
from fused_softmax.rows.operations.reductions import SUM
from fused_softmax.rows.plan.fused import plan_fused
from fused_softmax.rows.plan.logit_blocks import rows_of, usual_height
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.rows.plan.weight_gradient import WeightGradient
from fused_softmax.rows.programs.gradient import Gradient
from fused_softmax.rows.programs.objective import Objective, Role, Source, gradient_of_inputs
from fused_softmax.rows.programs.program import INPUTS, decode
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import plan_for
from fused_softmax.runtime.spec import Tensors

# Of the size of a first derivative's block. Smaller ones would wait for the weights in every product.
_BLOCKS_OF_MEMORY = 2


@dataclass(frozen=True)
class ObjectivePlan:
    """Returns the gradients of the tensors `wanted`, in that order."""

    objective: Objective
    wanted: tuple[int, ...]

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        given = [x.detach() for x in tensors.values()]
        gradient = gradient_of_inputs(self.objective, self.wanted)
        if not gradient.inputs:
            grads = {}
        elif any(source.products for source in self.objective.sources):
            grads = _BlockwisePass(self.objective, gradient, given, self.wanted).run()
        else:
            grads = self._in_one_launch(gradient, given)
        return tuple(
            grads[index].to(given[index].dtype)
            if index in grads
            else given[index].new_zeros(given[index].shape)
            for index in self.wanted
        )

    def _in_one_launch(self, gradient: Gradient, given: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each input is a tensor as it is."""
        addends = [source.addend for source in self.objective.sources if source.addend is not None]
        grads = _run_fused(gradient, [given[index] for index in addends])
        return {addends[index]: grad for index, grad in grads.items()}


def _run_fused(gradient: Gradient, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
    """Returns the gradients of the program's inputs, by their indices."""
    tensors = {f"input{index}": x for index, x in enumerate(inputs)}
    results = plan_for(plan_fused, tensors, program=gradient.program)(tensors)
    return dict(zip(gradient.inputs, results, strict=True))


class _BlockwisePass:
    """One pass over the rows. It makes a block of each input, and hands their gradients to the tensors."""

    def __init__(
        self, objective: Objective, gradient: Gradient, tensors: Sequence[Tensor], wanted: Sequence[int]
    ) -> None:
        self._objective = objective
        self._gradient = gradient
        self._tensors = tensors
        self._factors = objective.tensors_that_are(Role.FACTOR)
        self._total = tensors[self._factors[0]].numel()
        self._read = {int(step.value) for step in decode(gradient.program).steps if step.op in INPUTS}

        self._weights: dict[int, Tensor] = {}  # each in the dtype of its logits
        for source in objective.sources:
            for _, weight in source.products:
                if weight not in self._weights:
                    self._weights[weight] = tensors[weight].to(getattr(torch, source.dtype))
                    self._classes = len(tensors[weight])

        self._of_weights: dict[int, WeightGradient] = {}
        self._of_others: dict[int, Tensor] = {}
        for index in wanted:
            x = tensors[index]
            if index in self._weights:
                self._of_weights[index] = WeightGradient(x, self._weights[index].dtype)
            else:
                is_bias = objective.roles[index] is Role.SHARED
                self._of_others[index] = x.new_zeros(
                    x.shape, dtype=totals_dtype(x.dtype) if is_bias else x.dtype
                )

    def run(self) -> dict[int, Tensor]:
        """Returns the wanted gradients, by their tensors' indices."""
        sources = self._objective.sources
        held = [index for index in (*self._read, *self._gradient.inputs) if self._is_wide(sources[index])]
        height = usual_height(self._classes * len(held) // _BLOCKS_OF_MEMORY)
        for first in range(0, self._total, height):
            self._run_block(slice(first, min(first + height, self._total)))
        self._weights.clear()
        return self._of_others | {index: each.finish() for index, each in self._of_weights.items()}

    def _is_wide(self, source: Source) -> bool:
        """Whether an input has a value per class."""
        return source.addend is None or self._tensors[source.addend].shape[-1] == self._classes

    def _run_block(self, rows: slice) -> None:
        block = [
            self._weights.get(index, x) if role is Role.SHARED else rows_of(x, rows)
            for index, (x, role) in enumerate(zip(self._tensors, self._objective.roles, strict=True))
        ]
        factors = torch.cat([block[index] for index in self._factors], dim=1)
        unread = factors.new_empty(()).expand(len(factors), self._classes)
        inputs = [
            _input(source, block) if index in self._read else unread
            for index, source in enumerate(self._objective.sources)
        ]
        grads = _run_fused(self._gradient, inputs)
        del inputs

        is_dropped = (factors == 0).all(dim=1, keepdim=True)
        for index, grad in grads.items():
            source = self._objective.sources[index]
            if source.addend in self._of_others:
                self._add(source.addend, rows, grad)
            for x, weight in source.products:
                if x in self._of_others:
                    self._add(x, rows, torch.mm(grad, block[weight], out=grad.new_empty(block[x].shape)))
                if weight in self._of_weights:  # a dropped row's gradient is 0, but 0 * NaN would be NaN
                    self._of_weights[weight].add(grad, block[x].to(grad.dtype).masked_fill(is_dropped, 0))

    def _add(self, index: int, rows: slice, grad: Tensor) -> None:
        """Adds a block's part to the gradient of a tensor that is no weight."""
        total = self._of_others[index]
        if self._objective.roles[index] is Role.SHARED:
            total += run_rows(RowCall(SUM, dim=0, dtype=total.dtype), {X.name: grad})
        else:
            total.view(self._total, total.shape[-1])[rows] += grad


def _input(source: Source, block: Sequence[Tensor]) -> Tensor:
    """Returns a block of one of the program's inputs, from that block of each tensor."""
    dtype = getattr(torch, source.dtype)
    total = None if source.addend is None else block[source.addend].to(dtype)
    out = None
    for x, weight in source.products:
        hidden = block[x].to(dtype)
        if out is None:
            out = allocator((len(hidden), len(block[weight])), dtype)(hidden)
        if total is None:
            total = torch.mm(hidden, block[weight].T, out=out)
        else:
            total = torch.addmm(total, hidden, block[weight].T, out=out)
    assert total is not None
    return total
