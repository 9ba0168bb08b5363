"""The plans of the cross-entropy of `x @ linear_weight.T + linear_bias`, on the blocks of logit_blocks.py."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import (
    CLASSES,
    FIRST_CLASS_INDEX,
    IGNORE_INDEX,
    TARGET,
    TOTALS,
    WEIGHT,
    Z_LOSS,
    Learned,
    LossReduction,
    totals_dtype,
)
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.rows.plan.logit_blocks import (
    CLASS_DIM,
    ComputedRows,
    Gradients,
    Layer,
    LogitBlocks,
    Rows,
    as_results,
    block_height,
)
from fused_softmax.rows.plan.losses import LossCall, LossResults, ReductionPlan, plan_reduction
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.rows.plan.weight_gradient import sums_in_runs
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import process_group_named

_PART_CLASSES = 2048  # per pass, where the backward takes a few at a time


class LinearCall(NamedTuple):
    """All of a linear loss's call but its tensors."""

    loss: LossCall
    compute: torch.dtype  # the logits'
    gradients: tuple[Learned, ...] = ()  # those to make


class _Pass(NamedTuple):
    """The tensors of one pass over a layer's logits. Those with a value per row have one axis of rows."""

    layer: Layer
    target: Tensor
    weight: Tensor | None  # the classes' weights in the loss
    classes: Tensor | None  # the operand of that name
    totals: Tensor  # the forward pass fills them
    factor: Tensor | None  # in the backward pass, the gradient of each row's loss

    @staticmethod
    def of(call: LinearCall, tensors: Tensors, totals: Tensor, factor: Tensor | None = None) -> "_Pass":
        given = {name: x.detach() for name, x in tensors.items()}
        layer = Layer(given[X.name], given[Learned.WEIGHT.value], given.get(Learned.BIAS.value), call.compute)
        target = given[TARGET.name].flatten()
        return _Pass(layer, target, given.get(WEIGHT.name), given.get(CLASSES.name), totals, factor)

    def dropped_rows(self, loss: LossCall) -> Tensor:
        """Returns whether each row is ignored, or in the backward pass has no incoming gradient but 0."""
        dropped = self.target == loss.settings[IGNORE_INDEX]
        if self.factor is not None:
            is_zero = self.factor == 0
            dropped |= is_zero.all(-1) if is_zero.dim() == 2 else is_zero
        return dropped

    def part(self, classes: slice) -> "_Pass":
        """Returns the pass over only these classes. Its kernel allows for logits that round another way."""
        layer = self.layer
        if self.classes is None:  # the first class is 0, and this process has all
            class_range = torch.arange(2, device=self.target.device) * len(layer.weight)
        else:
            class_range = self.classes.clone()
        class_range[FIRST_CLASS_INDEX] += classes.start
        bias = None if layer.bias is None else layer.bias[classes]
        weight = None if self.weight is None else self.weight[classes]
        return self._replace(
            layer=layer._replace(weight=layer.weight[classes], bias=bias), weight=weight, classes=class_range
        )

    def run(self, loss: LossCall, rows: ComputedRows, wanted: Collection[Learned]) -> Gradients:
        """Goes through the blocks of logits, and returns the `wanted` gradients."""
        height = block_height(self.layer, rows, wanted)
        blocks = LogitBlocks(self.layer, rows, wanted, height)
        for block in rows.blocks(height):
            self._run_block(loss, blocks, block, makes_gradient=bool(wanted))
        return blocks.finish()

    def _run_block(self, loss: LossCall, blocks: LogitBlocks, rows: Rows, makes_gradient: bool) -> None:
        logits = blocks.logits(rows)
        operands = {X.name: logits, TARGET.name: self.target[rows]}
        if self.weight is not None:
            operands[WEIGHT.name] = self.weight
        if self.classes is not None:
            operands[CLASSES.name] = self.classes
        if self.factor is None:
            forward = RowCall(loss.forward, CLASS_DIM, self.totals.dtype, loss.settings)
            self.totals[:, rows] = run_rows(forward, dict(operands))  # a plan adds to its dictionary
        if makes_gradient:
            operands[FACTOR.name] = self.totals.new_ones(()) if self.factor is None else self.factor[rows]
            operands[TOTALS.name] = self.totals[:, rows]
            settings = loss.settings.without(Z_LOSS)
            backward = RowCall(loss.reduction.operation.backward, CLASS_DIM, logits.dtype, settings)
            blocks.add_gradient(rows, run_rows(backward, operands, out=logits))


@dataclass(frozen=True)
class LinearTrainingPlan:
    """Makes the loss, and from the same logits the call's gradients, which saves a product."""

    call: LinearCall
    reduction: ReductionPlan
    totals_dtype: torch.dtype
    checks_values: bool

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        """Returns the `LossResults`, and then the gradients of the sum of the rows' losses."""
        loss, _, wanted = self.call
        x = tensors[X.name]
        target = tensors[TARGET.name]
        if self.checks_values:
            loss.refuse_bad_targets(tensors, len(tensors[Learned.WEIGHT.value]))
        count = loss.forward.result.count
        totals = x.new_zeros((count, target.numel()), dtype=self.totals_dtype)
        whole = _Pass.of(self.call, tensors, totals)
        # Where no rows can be left out, only a gradient needs to know which are dropped.
        dropped = whole.dropped_rows(loss) if self.checks_values or wanted else None
        gradients = whole.run(loss, ComputedRows(target.numel(), dropped, self.checks_values), wanted)
        return *self.reduction.results(totals.view(count, *target.shape), tensors), *as_results(gradients, x)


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
    checks_values: bool

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        loss, compute, wanted = self.call
        target = tensors[TARGET.name]
        count = target.numel()
        totals = tensors[TOTALS.name].reshape(len(tensors[TOTALS.name]), count)
        per_row = (2,) if loss.reduction is LossReduction.WITH_ENTROPY else ()
        factor = tensors[FACTOR.name].detach().expand(target.shape + per_row).reshape(count, *per_row)
        whole = _Pass.of(self.call, tensors, totals, factor)
        rows = ComputedRows(count, whole.dropped_rows(loss), self.checks_values)

        if not sums_in_runs(compute):
            gradients = whole.run(loss, rows, wanted)
        elif Learned.INPUT in wanted:  # its blocks can be taller than the forward pass's
            gradients = whole.part(slice(0, None)).run(loss, rows, wanted)
        else:
            gradients = self._by_classes(whole, rows, tensors)
        if loss.group is not None and Learned.INPUT in wanted:
            dist.all_reduce(gradients[Learned.INPUT], group=process_group_named(loss.group))
        return as_results(gradients, tensors[X.name])

    def _by_classes(self, whole: _Pass, rows: ComputedRows, tensors: Tensors) -> Gradients:
        """Returns the parameters' gradients. Those need no whole rows, and a few classes take less memory."""
        whole = whole._replace(layer=whole.layer._replace(x=whole.layer.x.contiguous()))  # once for all parts
        gradients = {}
        for learned in self.call.gradients:
            like = tensors[learned.value]
            gradients[learned] = allocator(like.shape, like.dtype)(like)
        for first in range(0, len(whole.layer.weight), _PART_CLASSES):
            classes = slice(first, first + _PART_CLASSES)
            for learned, gradient in (
                whole.part(classes).run(self.call.loss, rows, self.call.gradients).items()
            ):
                gradients[learned][classes] = gradient
        return gradients
