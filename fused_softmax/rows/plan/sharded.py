"""Cross-entropy over classes that are sharded across the processes of a group."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.rows.kernels.common.loss_terms import Statistics, loss_and_slope
from fused_softmax.rows.operations.descriptors import RowOperation, Settings, X
from fused_softmax.rows.operations.losses import (
    CLASS_COUNT_INDEX,
    IGNORE_INDEX,
    SMOOTHING,
    TARGET,
    Z_LOSS,
    LossTotals,
    PredictionTotals,
    ShardTotals,
)
from fused_softmax.rows.operations.reductions import ARGMAX, LOGSUMEXP, MAX, SUM
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import process_group_named


@dataclass(frozen=True)
class ClassRangePlan:
    """Finds this process's first class and the number of all. They stay on the device, which saves a sync."""

    group: str
    rank: int
    classes: int  # on this process
    checks_values: bool

    def __call__(self, tensors: Tensors) -> Tensor:
        target = tensors[TARGET.name]
        own = torch.stack([target.new_full((), self.classes), target.new_full((), target.numel())])
        classes, rows = _gathered(own, self.group).T
        if self.checks_values and (rows != target.numel()).any():
            raise ValueError(f"target has {rows.tolist()} rows on group's processes: give each all rows")
        return torch.stack([classes[: self.rank].sum(), classes.sum()])


def plan_class_range(target: Target, tensors: Tensors, count: int, group: str) -> ClassRangePlan:
    return ClassRangePlan(group, dist.get_rank(process_group_named(group)), count, target.checks_values)


def merged_totals(own: Tensor, target: Tensor, classes: Tensor, group: str, settings: Settings) -> Tensor:
    """Returns the `LossTotals` that follow from the `ShardTotals` of every process. All get the same bits.

    If `PredictionTotals` follow the shards' totals, those of all classes follow the result's.
    """
    gathered = _gathered(own, group)
    everyones = gathered[:, : len(ShardTotals._fields)]
    shards = ShardTotals(*everyones.unbind(1))  # each is (processes, *rows)
    shift = _over_processes(MAX, shards.shift.masked_fill(shards.sum == 0, -torch.inf))
    log_sum = _over_processes(LOGSUMEXP, (shards.shift - shift) + shards.sum.log())
    sums = ShardTotals(*_over_processes(SUM, everyones))
    row = Statistics(
        shift=shift,
        log_sum=log_sum,
        target_distance=shift - sums.target_score,
        target_weight=sums.target_weight.masked_fill(sums.has_target == 0, torch.nan),
        weights=sums.weights,
        distances=_over_processes(SUM, shards.distances + shards.weights * (shift - shards.shift)),
    )
    class_count = classes[CLASS_COUNT_INDEX].to(shift.dtype)
    loss, slope = loss_and_slope(row, class_count, settings.if_set(SMOOTHING), settings.if_set(Z_LOSS))
    totals = list(LossTotals(loss, row.target_weight, shift, grad_scale=slope * (-log_sum).exp()))
    if len(own) > len(ShardTotals._fields):
        totals += _best_prediction(PredictionTotals.within(gathered.movedim(1, 0)))
    return torch.stack(totals).masked_fill_(target == settings[IGNORE_INDEX], 0)


def _best_prediction(shards: PredictionTotals) -> PredictionTotals:
    """Returns the prediction of the first process that has the highest logit. Each is (processes, *rows)."""
    has_no_classes = shards.ordinal == 0
    winner = _over_processes(ARGMAX, shards.logit.masked_fill(has_no_classes, -torch.inf))
    best = PredictionTotals._make(each.gather(0, winner[None])[0] for each in shards)
    # A process without classes wins only a row whose logits are all -inf, which predicts the first class.
    return best._replace(ordinal=best.ordinal.clamp(min=1))


def _over_processes(operation: RowOperation, x: Tensor) -> Tensor:
    return run_rows(RowCall(operation, dim=0, dtype=operation.result_dtype or x.dtype), {X.name: x})


def _gathered(own: Tensor, group: str) -> Tensor:
    """Returns every process's tensor, along a new first dimension."""
    members = process_group_named(group)
    everyones = own.new_empty((dist.get_world_size(members), *own.shape))
    dist.all_gather(list(everyones.unbind()), own, members)
    return everyones
