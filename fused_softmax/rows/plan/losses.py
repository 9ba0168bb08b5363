"""The plans of the losses: a row kernel's totals, merged across processes and reduced over the rows."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.rows.kernels.common.loss_terms import Statistics, loss_and_slope
from fused_softmax.rows.plan.planner import plan_rows, run_rows
from fused_softmax.rows.specs import ROW_TOTALS
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import process_group_named

NEVER_IGNORED = -(2**62)  # an ignore_index that stands for none


def totals_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def kernel_of(reduction: str, group: str = "") -> str:
    """The forward kernel. With the reduction "entropy", the loss is each row's, and beside it its entropy."""
    return "shard_statistics" if group else "entropy" if reduction == "entropy" else "cross_entropy"


def plan_cross_entropy(
    target: Target, tensors: Tensors, dtype: torch.dtype, reduction: str, group: str = "", **options: Any
) -> Plan:
    """The plan returns the loss, the `ROW_TOTALS`, and the sum of each over the rows."""
    logits, ignored = tensors["x"], options["ignore_index"]
    wide, classes = totals_dtype(dtype, logits.dtype), logits.shape[options["dim"]]
    each_row = plan_rows(target, tensors, op=kernel_of(reduction, group), dtype=wide, **options)
    reduced = plan_reduction(target, tensors["target"].numel(), wide, dtype, reduction)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        if group and target.checks_values:  # before any process waits for another
            refuse_bad_targets(tensors["target"], int(tensors["classes"][1]), ignored)
        totals = each_row(tensors)
        results = reduced(merged(totals, tensors, group, options) if group else totals)
        # The kernel gives a bad target the weight NaN.
        if target.checks_values and not group and (math.isnan(results[2].tolist()[1]) or not classes):
            refuse_bad_targets(tensors["target"], classes, ignored)
        return results

    return run


def plan_reduction(target: Target, rows: int, wide: torch.dtype, dtype: torch.dtype, reduction: str) -> Plan:
    """From the totals to the results of `plan_cross_entropy`."""
    by_row = meta([len(ROW_TOTALS[kernel_of(reduction)]), rows], wide)
    all_rows = plan_rows(target, {"x": by_row}, op="sum", dim=1, dtype=wide)

    def run(totals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sums = all_rows({"x": totals})
        if reduction == "mean":
            loss = sums[0] / sums[1]
            return loss if dtype == wide else loss.to(dtype=dtype), totals, sums
        if reduction == "entropy":
            return torch.stack([totals[0], totals[-1]], -1).to(dtype=dtype), totals, sums
        return (sums if reduction == "sum" else totals)[0].to(dtype=dtype, copy=True), totals, sums

    return run


def merged(statistics: Tensor, tensors: Tensors, group: str, options: dict[str, Any]) -> Tensor:
    """Cross-entropy's totals, from the `shard_statistics` of every process. All get the same bits."""

    def reduce(op: str, x: Tensor) -> Tensor:
        return run_rows({"x": x}, op=op, dim=0, dtype=x.dtype)

    by_name = _gathered(statistics, group).transpose(0, 1)
    shifts, sums, *_, weights, distances = by_name
    shift = reduce("max", shifts.masked_fill(sums == 0, -torch.inf))
    log_sum = reduce("logsumexp", (shifts - shift) + sums.log())
    _, _, owners, score, weight, all_weights, _ = reduce("sum", by_name.transpose(0, 1))
    weight = weight.masked_fill(owners == 0, torch.nan)
    distance = reduce("sum", distances + weights * (shift - shifts))
    row = Statistics(shift, log_sum, shift - score, weight, all_weights, distance)
    in_force = {name: value for name, value in options.items() if value}
    loss, slope = loss_and_slope(row, tensors["classes"][1].to(shift.dtype), in_force)
    totals = torch.stack([loss, weight, shift, slope * (-log_sum).exp()])
    return totals.masked_fill_(tensors["target"] == options["ignore_index"], 0)


def plan_class_range(target: Target, tensors: Tensors, count: int, group: str) -> Plan:
    """The plan returns this process's first class and the number of all, on the device: no sync is needed."""
    rank, rows = dist.get_rank(process_group_named(group)), tensors["target"].numel()

    def run(tensors: Tensors) -> Tensor:
        own = torch.stack([tensors["target"].new_full((), size) for size in (count, rows)])
        counts, all_rows = _gathered(own, group).T
        if target.checks_values and (all_rows != rows).any():
            raise ValueError(f"target has {all_rows.tolist()} rows on group's processes: give each all rows")
        return torch.stack([counts[:rank].sum(), counts.sum()])

    return run


def refuse_bad_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    bad = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if bad.numel():
        otherwise = f", or ignore_index ({ignore_index})" * (ignore_index != NEVER_IGNORED)
        raise IndexError(f"target has {int(bad[0])}: use classes from 0 to {classes - 1}{otherwise}")


def plan_divergence(target: Target, tensors: Tensors, **options: Any) -> Plan:
    """The plan returns each row's divergence, and its `ROW_TOTALS`."""
    each_row = plan_rows(target, tensors, op="kl_divergence", **options)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        totals = each_row(tensors)
        return totals[0].clone(), totals

    return run


def _gathered(own: Tensor, group: str) -> Tensor:
    members = process_group_named(group)
    everyones = own.new_empty((dist.get_world_size(members), *own.shape))
    dist.all_gather(list(everyones.unbind()), own, members)
    return everyones
