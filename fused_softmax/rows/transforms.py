"""The custom ops' rules for `torch.func.vmap`, `FlopCounterMode` and DTensors. Importing registers them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fused_softmax.axes import Axes
from fused_softmax.rows import ops
from fused_softmax.rows.specs import BY_COLUMN, ELEMENTWISE
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.sharding import Combined, on_shards


def _more_rows(batch: Batch, **changes: Any) -> Any:
    """The mapped dimension is one more that rows lie along."""
    tensors, rank = {}, batch.stacked("x").dim()
    for name in batch.op.tensors_in(batch.arguments).keys() - set(BY_COLUMN):
        x = batch.stacked(name)
        missing = 0 if name == "totals" else rank - x.dim() - (name not in ELEMENTWISE)
        tensors[name] = x.movedim(0, 1) if name == "totals" else x[(slice(None), *[None] * missing)]
    return batch.call(tensors, dim=batch.arguments["dim"] + 1, **changes)


def _mapped(batch: Batch) -> Any:
    if batch.mapped.keys() & BY_COLUMN or batch.stacked("x").dim() == 1:
        return batch.one_by_one()
    if batch.op is ops.kl_divergence:
        divergences, totals = _more_rows(batch)
        return divergences, totals.movedim(1, 0)
    if batch.op is not ops.cross_entropy:
        return _more_rows(batch)
    losses, totals, _ = _more_rows(batch, **_unreduced(batch.arguments))
    by_call = totals.movedim(1, 0)
    sums = by_call[..., None].flatten(2).sum(2)
    loss = _reduced(batch.arguments, losses, losses[..., None].flatten(1).sum(1), sums[:, 1])
    return loss, by_call, sums


def _sharded(op: Op, arguments: dict[str, Any]) -> Any:
    if arguments.get("group"):
        raise TypeError(
            "group takes each process's own classes as a plain tensor: pass to_local(), or no group"
        )
    rank, dim = arguments["x"].dim(), arguments.get("dim", arguments["x"].dim() - 1)
    whole = (dim, rank - 2, rank - 1) if arguments.get("causal") else (dim,)
    elements = tuple(None if axis in whole else axis for axis in range(rank))
    rows = elements[:dim] + elements[dim + 1 :]
    given = [name for name in ("x", "teacher", "mask", "bias") if arguments.get(name) is not None]
    axes = {name: elements[rank - arguments[name].dim() :] for name in given}
    if op is ops.kl_divergence:
        return on_shards(op, arguments, axes, [rows, (None, *rows)])
    if op not in (ops.cross_entropy, ops.linear_loss):
        return on_shards(op, arguments, axes, [elements if arguments.get("keepdim", True) else rows])
    axes["target"] = rows
    loss_axes = (*rows, None) if arguments["reduction"] == "entropy" else rows
    results: list[Axes | Combined] = [loss_axes, (None, *rows), Combined.SUM]
    losses, totals, sums = on_shards(op, arguments | _unreduced(arguments), axes, results)
    return _reduced(arguments, losses, losses.sum(), sums[1]), totals, sums


def _unreduced(arguments: dict[str, Any]) -> dict[str, Any]:
    reduction = "entropy" if arguments["reduction"] == "entropy" else "none"
    return {"reduction": reduction, "dtype": torch.promote_types(arguments["dtype"], torch.float32)}


def _reduced(arguments: dict[str, Any], losses: Tensor, total: Tensor, weight: Tensor) -> Tensor:
    reduction = arguments["reduction"]
    loss = total if reduction == "sum" else total / weight if reduction == "mean" else losses
    return loss.to(arguments["dtype"])


def _linear_flops(op: Op, *values: Any, out_val: Any = None) -> int:
    """The products that plain PyTorch would need: logits that are made again do not count."""
    arguments = op.named(values)
    gradients = set(arguments.get("early", arguments.get("wanted", "")).split()) - {"linear_bias"}
    products = len(gradients) + (op is not ops.linear_loss_backward)
    return 2 * products * arguments["target"].numel() * arguments["linear_weight"].numel()


for _op in (ops.softmax, ops.reduce, ops.scan, ops.cross_entropy, ops.kl_divergence):
    _op.register_dtensor_rule(_sharded)
    register_vmap(_op, _mapped)
for _op in (
    ops.softmax_backward,
    ops.logsumexp_backward,
    ops.cross_entropy_backward,
    ops.kl_divergence_backward,
):
    register_vmap(_op, _mapped)
ops.linear_loss.register_dtensor_rule(_sharded)
for _op in (ops.linear_loss, ops.linear_loss_training, ops.linear_loss_backward):
    register_vmap(_op, Batch.one_by_one)
    register_flop_formula(getattr(torch.ops.fused_softmax, _op.name), get_raw=True)(
        partial(_linear_flops, _op)
    )
register_vmap(ops.class_range, Batch.one_by_one)
