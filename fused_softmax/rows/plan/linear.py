"""The plans of the losses of `x @ linear_weight.T + linear_bias`, which logit_blocks.py computes."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.rows.operations.losses import TARGET, TOTALS, Learned, LossReduction, totals_dtype
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.plan.logit_blocks import LinearCall, LinearTensors, LogitBlocks
from fused_softmax.rows.plan.losses import LossResults, ReductionPlan, plan_reduction
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import process_group_named


@dataclass(frozen=True)
class LinearTrainingPlan:
    """Makes the loss, and from the same logits the call's gradients, which saves a product."""

    call: LinearCall
    reduction: ReductionPlan
    totals_dtype: torch.dtype
    checks_values: bool

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        """Returns the `LossResults`, and then the gradients of the sum of the rows' losses."""
        given = LinearTensors.of(tensors)
        if self.checks_values:
            self.call.loss.refuse_bad_targets(tensors, len(given.linear_weight))
        blocks = LogitBlocks(self.call, given, self.checks_values)
        count = self.call.loss.forward.result.count
        totals = given.x.new_zeros((count, given.target.numel()), dtype=self.totals_dtype)
        blocks.by_rows(self.call.gradients, totals)
        return *self.reduction.results(totals.view(count, *given.target.shape), tensors), *blocks.gradients()


@dataclass(frozen=True)
class LinearLossPlan:
    """Makes the loss alone."""

    without_gradients: LinearTrainingPlan

    def __call__(self, tensors: Tensors) -> LossResults:
        loss, totals, sums, *_ = self.without_gradients(tensors)
        return loss, totals, sums


def plan_linear_loss(
    target: Target, tensors: Tensors, call: LinearCall, dtype: torch.dtype
) -> LinearTrainingPlan:
    wide = totals_dtype(dtype, call.compute)
    reduction = plan_reduction(target, call.loss, tensors[TARGET.name].numel(), wide, dtype)
    return LinearTrainingPlan(call, reduction, wide, target.checks_values)


@dataclass(frozen=True)
class LinearGradientsPlan:
    """Makes the call's gradients in the backward pass, from logits that it multiplies out again."""

    call: LinearCall
    by_rows: tuple[Learned, ...]
    by_classes: tuple[Learned, ...]
    checks_values: bool

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        loss = self.call.loss
        given = LinearTensors.of(tensors)
        rows = given.target.numel()
        totals = tensors[TOTALS.name].reshape(len(tensors[TOTALS.name]), rows)
        per_row = (2,) if loss.reduction is LossReduction.WITH_ENTROPY else ()
        factor = tensors[FACTOR.name].detach().expand(given.target.shape + per_row).reshape(rows, *per_row)

        blocks = LogitBlocks(self.call, given, self.checks_values, factor)
        if self.by_rows:
            blocks.by_rows(self.by_rows, totals)
        if self.by_classes:
            blocks.by_classes(self.by_classes, totals)
        if loss.group is not None and Learned.INPUT in self.call.gradients:
            dist.all_reduce(blocks.grads[Learned.INPUT], group=process_group_named(loss.group))
        return blocks.gradients()


def plan_linear_gradients(target: Target, call: LinearCall) -> LinearGradientsPlan:
    """A 16-bit weight's gradient is summed in float32, a few classes at a time: whole, it would be large."""
    by_classes: tuple[Learned, ...] = ()
    if call.compute.itemsize == 2:
        by_classes = tuple(each for each in call.gradients if each is not Learned.INPUT)
    by_rows = tuple(each for each in call.gradients if each not in by_classes)
    return LinearGradientsPlan(call, by_rows, by_classes, target.checks_values)
