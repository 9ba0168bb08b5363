"""The custom ops' rules for `torch.func.vmap`, DTensors and `FlopCounterMode`. Importing registers them.

Rows are independent. So a mapped dimension is one more that rows lie along, and tensors may be sharded
along any dimension but `dim`. An operand's `Span` says where it has those dimensions.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fused_softmax.axes import Axes
from fused_softmax.rows import ops
from fused_softmax.rows.operations.descriptors import Operand, RowOperation, Span, X
from fused_softmax.rows.operations.losses import (
    KL_DIVERGENCE,
    SHARD_STATISTICS,
    TARGET_WEIGHT_INDEX,
    Learned,
    LossReduction,
    Side,
)
from fused_softmax.rows.operations.reductions import KEEPDIM
from fused_softmax.rows.operations.softmax import CAUSAL
from fused_softmax.rows.row_op import RowOp, row_ops
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.sharding import Combined, on_shards

_LOSS_OPERANDS = SHARD_STATISTICS.operands  # this kernel of cross-entropy's has them all


def register_rules(op: RowOp[Any]) -> None:
    """Gives an op the rules for `vmap` and DTensors that follow from its operations."""
    register_vmap(op, partial(_mapped_rows, op))
    op.register_dtensor_rule(lambda _, arguments: _sharded_rows(op, arguments))


def _given(operands: Iterable[Operand], arguments: dict[str, Any]) -> list[Operand]:
    return [operand for operand in operands if arguments[operand.name] is not None]


# vmap


def _mapped_rows(op: RowOp[RowOperation], batch: Batch) -> Tensor:
    operands = op.parse(batch.arguments["op"]).operands
    return _as_more_rows(batch, operands) if _is_more_rows(batch, operands) else batch.one_by_one()


def _mapped_divergence(batch: Batch) -> tuple[Tensor, Tensor]:
    divergences, totals = _as_more_rows(batch, KL_DIVERGENCE.operands)
    return divergences, totals.movedim(1, 0)


def _mapped_cross_entropy(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    if not _is_more_rows(batch, _LOSS_OPERANDS):
        return batch.one_by_one()
    losses, totals, _ = _as_more_rows(batch, _LOSS_OPERANDS, **_unreduced(batch.arguments))
    totals = totals.movedim(1, 0)
    # With a last dimension of size 1, there is one to flatten even where a call has a single row.
    sums = totals[..., None].flatten(2).sum(2)
    total_loss = losses[..., None].flatten(1).sum(1)
    return _reduced(batch.arguments, losses, total_loss, sums[:, TARGET_WEIGHT_INDEX]), totals, sums


def _is_more_rows(batch: Batch, operands: Sequence[Operand]) -> bool:
    """Returns whether one call can serve the batch: `x` is no scalar, and what rows share is not mapped."""
    if any(operand.is_shared_by_rows and operand.name in batch.mapped for operand in operands):
        return False
    return batch.stacked(X.name).dim() > 1


def _as_more_rows(batch: Batch, operands: Sequence[Operand], **changes: Any) -> Any:
    """Calls the op once, with the mapped dimension before the first of `x`."""
    rank = batch.stacked(X.name).dim()
    tensors = {}
    for operand in _given(operands, batch.arguments):
        if operand.is_shared_by_rows:
            continue
        stacked = batch.stacked(operand.name)
        if operand.span is Span.TOTALS:
            stacked = stacked.movedim(0, 1)
        else:  # the dimensions that it lacks now come after the mapped one, so they must be there
            full_rank = rank if operand.span is Span.ELEMENT else rank - 1
            for _ in range(full_rank - stacked.dim()):
                stacked = stacked.unsqueeze(1)
        tensors[operand.name] = stacked
    return batch.call(tensors, dim=batch.arguments["dim"] + 1, **changes)


# DTensors


class _Labels:
    """Labels each dimension of `x` by its number, but for those that a kernel needs whole."""

    def __init__(self, x: Tensor, dim: int, causal: bool = False) -> None:
        rank = x.dim()
        whole = (dim, rank - 2, rank - 1) if causal else (dim,)
        self.elements: Axes = tuple(None if axis in whole else axis for axis in range(rank))
        self.rows: Axes = self.elements[:dim] + self.elements[dim + 1 :]
        self.totals: Axes = (None, *self.rows)

    def of(self, operands: Iterable[Operand], arguments: dict[str, Any]) -> dict[str, Axes]:
        """Returns the labels of the given operands. What all rows share has none, and so is replicated."""
        axes = {}
        for operand in _given(operands, arguments):
            rank = arguments[operand.name].dim()
            if operand.span is Span.TOTALS:
                axes[operand.name] = self.totals
            elif operand.span is Span.ROW and rank == len(self.rows):
                axes[operand.name] = self.rows
            elif not operand.is_shared_by_rows:
                axes[operand.name] = self.elements[len(self.elements) - rank :]
        return axes


def _sharded_rows(op: RowOp[RowOperation], arguments: dict[str, Any]) -> Tensor:
    operation = op.parse(arguments["op"])
    labels = _Labels(arguments[X.name], arguments["dim"], arguments.get(CAUSAL.name, False))
    keeps_dim = operation.result.span is Span.ELEMENT or arguments.get(KEEPDIM.name, False)
    result = labels.elements if keeps_dim else labels.rows
    return on_shards(op, arguments, labels.of(operation.operands, arguments), [result])


def _sharded_divergence(op: Op, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    labels = _Labels(arguments[X.name], arguments["dim"])
    return on_shards(
        op, arguments, labels.of(KL_DIVERGENCE.operands, arguments), [labels.rows, labels.totals]
    )


def _sharded_loss(op: Op, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The rule of cross-entropy, and of the linear loss, which needs its last dimension whole."""
    if arguments["group"]:
        raise TypeError(
            "group takes each process's own classes as a plain tensor: pass to_local(), or no group"
        )
    x = arguments[X.name]
    labels = _Labels(x, arguments.get("dim", x.dim() - 1))
    with_entropy = LossReduction(arguments["reduction"]) is LossReduction.WITH_ENTROPY
    losses, totals, sums = on_shards(
        op,
        arguments | _unreduced(arguments),
        labels.of(_LOSS_OPERANDS, arguments),
        [(*labels.rows, None) if with_entropy else labels.rows, labels.totals, Combined.SUM],
    )
    return _reduced(arguments, losses, losses.sum(), sums[TARGET_WEIGHT_INDEX]), totals, sums


def _sharded_linear_divergence(op: Op, arguments: dict[str, Any]) -> Tensor:
    x = arguments[X.name]
    labels = _Labels(x, x.dim() - 1)
    axes = {side.named(X.name): labels.elements for side in Side}
    losses = on_shards(op, arguments | _unreduced(arguments), axes, [labels.rows])
    return _reduced(arguments, losses, losses.sum(), losses.numel())


# The losses' rules take each row's loss from the op, and reduce those themselves.


def _unreduced(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes that make a loss's op give each row's loss, in at least float32."""
    reduction = LossReduction(arguments["reduction"])
    if reduction is not LossReduction.WITH_ENTROPY:
        reduction = LossReduction.NONE
    return dict(reduction=reduction.value, dtype=torch.promote_types(arguments["dtype"], torch.float32))


def _reduced(arguments: dict[str, Any], losses: Tensor, total: Tensor, weight: Tensor | int) -> Tensor:
    """Returns the loss that the call asked for, from the rows' losses, their total and their weight."""
    reduction = LossReduction(arguments["reduction"])
    if reduction is LossReduction.MEAN:
        loss = total / weight
    elif reduction is LossReduction.SUM:
        loss = total
    else:
        loss = losses
    return loss.to(arguments["dtype"])


# FlopCounterMode


def _linear_flops(
    op: Op, sides: Iterable[Side], makes_loss: bool, gradients: str | None, *values: Any, out_val: Any = None
) -> int:
    """Counts the products that plain PyTorch would need: logits that are made again do not count.

    `gradients` is each side's parameter that names those the op makes, if it has one.
    """
    arguments = op.named(values)
    rows = math.prod(arguments[X.name].shape[:-1])
    flops = 0
    for side in sides:
        weight = arguments[side.named(Learned.WEIGHT.value)]
        if weight is None:  # this side is given as logits
            continue
        made = () if gradients is None else Learned.parse(arguments[side.named(gradients)])
        products = len([learned for learned in made if learned is not Learned.BIAS])
        if makes_loss:
            products += 1
        flops += 2 * products * rows * weight.numel()
    return flops


def _register_linear(op: Op, sides: Iterable[Side], makes_loss: bool, gradients: str | None) -> None:
    register_vmap(op, Batch.one_by_one)
    packet = getattr(torch.ops.fused_softmax, op.name)
    register_flop_formula(packet, get_raw=True)(partial(_linear_flops, op, sides, makes_loss, gradients))


for _op in row_ops():
    register_rules(_op)

register_vmap(ops.kl_divergence, _mapped_divergence)
register_vmap(ops.cross_entropy, _mapped_cross_entropy)
register_vmap(ops.class_range, Batch.one_by_one)
ops.kl_divergence.register_dtensor_rule(_sharded_divergence)
ops.cross_entropy.register_dtensor_rule(_sharded_loss)
ops.linear_loss.register_dtensor_rule(_sharded_loss)
ops.linear_divergence.register_dtensor_rule(_sharded_linear_divergence)

_register_linear(ops.linear_loss, [Side.MODEL], makes_loss=True, gradients=None)
_register_linear(ops.linear_loss_training, [Side.MODEL], makes_loss=True, gradients="early")
_register_linear(ops.linear_loss_backward, [Side.MODEL], makes_loss=False, gradients="wanted")
_register_linear(ops.linear_divergence, Side, makes_loss=True, gradients=None)
_register_linear(ops.linear_divergence_training, Side, makes_loss=True, gradients="early")
_register_linear(ops.linear_divergence_backward, Side, makes_loss=False, gradients="wanted")
