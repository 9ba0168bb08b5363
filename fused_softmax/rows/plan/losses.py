"""The plans of the losses: a row kernel's totals, merged across processes and reduced over the rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import Number, RowOperation, Settings, X
from fused_softmax.rows.operations.losses import (
    CLASS_COUNT_INDEX,
    CLASSES,
    DIVERGENCE_INDEX,
    ENTROPY_INDEX,
    IGNORE_INDEX,
    KL_DIVERGENCE,
    LOSS_INDEX,
    LOSS_OPTIONS,
    NEVER_IGNORED,
    PREDICTING,
    SHARD_STATISTICS,
    TARGET,
    TARGET_WEIGHT_INDEX,
    LossReduction,
    totals_dtype,
)
from fused_softmax.rows.operations.reductions import SUM
from fused_softmax.rows.plan.planner import RowPlan, plan_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.rows.plan.sharded import merged_totals
from fused_softmax.rows.plan.tiling import UNFORCED, Forced
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target

# The loss, the totals of each row, and the sum of each total over the rows. Ops return plain tuples.
LossResults = tuple[Tensor, Tensor, Tensor]


class LossCall(NamedTuple):
    """What the ops of cross-entropy and of the linear losses share, but for their tensors."""

    reduction: LossReduction
    group: str | None = None  # the name of the process group over which the classes are sharded
    settings: Settings = Settings()
    predicts: bool = False  # the totals end with the `PredictionTotals`

    @staticmethod
    def parse(
        reduction: str, group: str, options: Mapping[str, Number], predicts: bool = False
    ) -> "LossCall":
        """Reads an op's arguments."""
        settings = Settings.parse(LOSS_OPTIONS, options)
        return LossCall(LossReduction(reduction), group or None, settings, predicts)

    @property
    def forward(self) -> RowOperation:
        operation = self.reduction.operation if self.group is None else SHARD_STATISTICS
        return PREDICTING[operation] if self.predicts else operation

    def refuse_bad_targets(self, tensors: Tensors, own_classes: int) -> None:
        """Raises for a target that is neither a class nor ignored. It reads the tensors' values."""
        target = tensors[TARGET.name]
        classes = own_classes if self.group is None else int(tensors[CLASSES.name][CLASS_COUNT_INDEX])
        ignore_index = self.settings[IGNORE_INDEX]
        bad = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
        if bad.numel():
            otherwise = "" if ignore_index == NEVER_IGNORED else f", or ignore_index ({ignore_index})"
            raise IndexError(f"target has {int(bad[0])}: use classes from 0 to {classes - 1}{otherwise}")


@dataclass(frozen=True, slots=True)
class ReductionPlan:
    """Turns what a loss's forward kernel wrote into the op's results."""

    call: LossCall
    sum_over_rows: RowPlan
    dtype: torch.dtype  # the loss's

    def results(self, totals: Tensor, tensors: Tensors) -> LossResults:
        reduction, group, settings, _ = self.call
        if group is not None:
            totals = merged_totals(totals, tensors[TARGET.name], tensors[CLASSES.name], group, settings)
        sums = self.sum_over_rows({"x": totals})
        if reduction is LossReduction.MEAN:
            loss = sums[LOSS_INDEX] / sums[TARGET_WEIGHT_INDEX]
            if loss.dtype != self.dtype:
                loss = loss.to(dtype=self.dtype)
        elif reduction is LossReduction.SUM:
            loss = sums[LOSS_INDEX].to(dtype=self.dtype, copy=True)  # an op's results share no memory
        elif reduction is LossReduction.NONE:
            loss = totals[LOSS_INDEX].to(dtype=self.dtype, copy=True)
        else:
            loss = torch.stack([totals[LOSS_INDEX], totals[ENTROPY_INDEX]], -1).to(dtype=self.dtype)
        return loss, totals, sums


def plan_reduction(
    target: Target, call: LossCall, rows: int, wide: torch.dtype, dtype: torch.dtype
) -> ReductionPlan:
    """Returns the plan from the totals of that many rows, in the dtype `wide`, to a loss in `dtype`."""
    totals = meta([call.reduction.totals_count(call.predicts), rows], wide)
    return ReductionPlan(call, plan_rows(target, {X.name: totals}, RowCall(SUM, dim=1, dtype=wide)), dtype)


@dataclass(frozen=True, slots=True)
class CrossEntropyPlan:
    call: LossCall
    each_row: RowPlan
    reduction: ReductionPlan
    classes: int  # on this process
    checks_before: bool  # the targets, in every call
    checks_after: bool  # the targets, if the kernel has met a bad one

    def __call__(self, tensors: Tensors) -> LossResults:
        if self.checks_before:
            self.call.refuse_bad_targets(tensors, self.classes)
        loss, totals, sums = self.reduction.results(self.each_row(tensors), tensors)
        if self.checks_after and math.isnan(sums.tolist()[TARGET_WEIGHT_INDEX]):
            self.call.refuse_bad_targets(tensors, self.classes)
        return loss, totals, sums


def plan_cross_entropy(
    target: Target, tensors: Tensors, call: LossCall, dim: int, dtype: torch.dtype, forced: Forced = UNFORCED
) -> CrossEntropyPlan:
    logits = tensors[X.name]
    classes = logits.shape[dim]
    wide = totals_dtype(dtype, logits.dtype)
    # The kernel gives a bad target the weight NaN, which costs less to look for than the target. But without
    # classes no kernel runs, and with a group the error must come before any process waits for another.
    kernel_finds_them = call.group is None and classes > 0
    return CrossEntropyPlan(
        call=call,
        each_row=plan_rows(target, tensors, RowCall(call.forward, dim, wide, call.settings, forced)),
        reduction=plan_reduction(target, call, tensors[TARGET.name].numel(), wide, dtype),
        classes=classes,
        checks_before=target.checks_values and not kernel_finds_them,
        checks_after=target.checks_values and kernel_finds_them,
    )


@dataclass(frozen=True)
class DivergencePlan:
    each_row: RowPlan

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """Returns each row's divergence, and its totals."""
        totals = self.each_row(tensors)
        return totals[DIVERGENCE_INDEX].clone(), totals


def plan_divergence(
    target: Target, tensors: Tensors, dim: int, dtype: torch.dtype, settings: Settings
) -> DivergencePlan:
    return DivergencePlan(plan_rows(target, tensors, RowCall(KL_DIVERGENCE, dim, dtype, settings)))
