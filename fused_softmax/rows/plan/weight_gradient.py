"""Sums a linear layer's weight gradient over blocks of rows, in the dtype of the logits.

A product adds its block to the sum in float32 and rounds once, at no further cost. A 16-bit sum stays
accurate for only a few such roundings, a *run*. So after each run it is carried into a second tensor, and
keeps only what the carry rounds off, as in Kahan's summation. A float32 sum would take as much memory as
both even for one run, and a pass over it for every block.
"""

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.gradient_steps import ADDEND, COMPENSATED_ADD, REMAINDER
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.launching.pages import allocator

BLOCKS_PER_RUN = 4  # each costs up to a unit of rounding, and the promised accuracy always allows four


def sums_in_runs(compute: torch.dtype) -> bool:
    """Returns whether a sum in this dtype needs carries."""
    return compute.itemsize == 2


class WeightGradient:
    """The sum of `grad.T @ x` over the blocks so far. Those two have the dtype `compute`."""

    def __init__(self, weight: Tensor, compute: torch.dtype) -> None:
        self._dtype = weight.dtype
        self._allocate = allocator(weight.shape, compute)
        self._run = self._allocate(weight)
        self._carried: Tensor | None = None  # the sum of the earlier runs, in the weight's dtype
        self._blocks = 0

    def add(self, grad: Tensor, x: Tensor) -> None:
        """Adds a block's part. `grad` is the gradient of its logits, and `x` its hidden states."""
        if self._blocks == 0:
            torch.mm(grad.T, x, out=self._run)
        else:
            if sums_in_runs(self._run.dtype) and self._blocks % BLOCKS_PER_RUN == 0:
                self._end_run()
            self._run.addmm_(grad.T, x)
        self._blocks += 1

    def finish(self) -> Tensor:
        """Returns the sum, in the weight's dtype."""
        if self._blocks == 0:
            self._run.zero_()
        if self._carried is None:
            return self._run.to(self._dtype)
        self._end_run()
        return self._carried

    def _end_run(self) -> None:
        if self._carried is None:
            self._carried = self._run.to(self._dtype)
            self._run = self._allocate(self._carried).zero_()
        else:
            tensors = {X.name: self._carried, ADDEND.name: self._run, REMAINDER.name: self._run}
            run_rows(RowCall(COMPENSATED_ADD, dim=1, dtype=self._dtype), tensors, out=self._carried)
