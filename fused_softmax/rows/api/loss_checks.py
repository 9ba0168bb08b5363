"""Validates the losses' arguments."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.checks import (
    FLOATS,
    check_choice,
    check_device,
    check_dtype,
    check_flag,
    check_floats,
    check_tensor,
)
from fused_softmax.rows import ops
from fused_softmax.rows.api.checks import autocast_device, check_operand
from fused_softmax.rows.operations.losses import LOSS_OPTIONS, TARGET, WEIGHT, LossReduction, totals_dtype

Group = Any  # a torch.distributed.ProcessGroup, or None

PUBLIC_REDUCTIONS = (LossReduction.MEAN.value, LossReduction.SUM.value, LossReduction.NONE.value)


class LossOptions(NamedTuple):
    """A loss's options, as the user gave them. Each of `LOSS_OPTIONS` has the field of its name."""

    ignore_index: int
    reduction: str
    smoothing: float
    scale: float
    softcap: float
    z_loss: float
    dtype: torch.dtype | None
    group: Group
    predicts: bool

    def arguments(
        self, logits_dtype: torch.dtype, classes: int, target: Tensor, weight: Tensor | None
    ) -> dict[str, Any]:
        """Returns the validated arguments that the losses' ops share, for `classes` on this process."""
        check_choice("reduction", self.reduction, PUBLIC_REDUCTIONS)
        check_flag("return_predictions", self.predicts)
        numbers = self.checked_numbers()
        if weight is not None:
            check_operand(WEIGHT, weight, (classes,), target.device)
        dtype = self.loss_dtype(logits_dtype, target)
        group = _name_of(self.group)
        target = target.long()
        class_range = None
        if self.group is not None:  # last, because the other processes wait for it
            class_range = ops.class_range(target=target, count=classes, group=group)
        return dict(
            numbers,
            target=target,
            weight=weight,
            classes=class_range,
            reduction=self.reduction,
            dtype=dtype,
            group=group,
            predicts=self.predicts,
        )

    def checked_numbers(self) -> dict[str, Any]:
        return {option.name: option.checked(getattr(self, option.name)) for option in LOSS_OPTIONS}

    def loss_dtype(self, logits_dtype: torch.dtype, target: Tensor) -> torch.dtype:
        if self.dtype is not None:
            check_dtype("dtype", self.dtype, FLOATS)
            return self.dtype
        if torch.is_autocast_enabled(autocast_device(target)):
            return totals_dtype(logits_dtype)
        return logits_dtype


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """Returns the rows' losses under one of the `PUBLIC_REDUCTIONS`. The mean divides by the rows."""
    if reduction == LossReduction.NONE.value:
        return losses
    return losses.sum() if reduction == LossReduction.SUM.value else losses.mean()


def class_dim(rank: int) -> int:
    """Returns the dimension of `cross_entropy`'s classes, as in PyTorch: 1, unless there is only one."""
    return min(rank - 1, 1)


def check_target(target: Tensor, logits: Tensor) -> None:
    """Checks the target of logits whose classes are dimension 1."""
    _check_indices(target, logits, "logits", 1)
    expected = list(logits.shape)
    del expected[class_dim(logits.dim())]
    if list(target.shape) != expected:
        raise ValueError(
            f"target is {tuple(target.shape)}, but logits of {tuple(logits.shape)} need "
            f"{tuple(expected)}: classes are dimension 1"
        )


def check_token_target(target: Tensor, input: Tensor) -> None:
    """Checks the target of logits or hidden states whose last dimension is the classes or features."""
    _check_indices(target, input, "input", -1)
    if target.shape != input.shape[:-1]:
        raise ValueError(
            f"target is {tuple(target.shape)}, but input of {tuple(input.shape)} needs "
            f"{tuple(input.shape[:-1])}: one target for each row"
        )


class LayerNames(NamedTuple):
    """What a public function calls a linear layer's tensors."""

    x: str = "input"
    weight: str = "linear_weight"
    bias: str = "linear_bias"


_USUAL_NAMES = LayerNames()


def check_layer_or_logits(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, names: LayerNames = _USUAL_NAMES
) -> torch.dtype:
    """As `check_linear`, but without a weight, `x` is the logits themselves."""
    if weight is not None:
        return check_linear(x, weight, bias, names)
    check_floats(names.x, x)
    if x.dim() == 0:
        raise ValueError(f"{names.x} is a scalar: give it a dimension of classes")
    if bias is not None:
        raise ValueError(f"{names.bias} needs {names.weight}: pass that too, or add the bias to the logits")
    return x.dtype


def check_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, names: LayerNames = _USUAL_NAMES
) -> torch.dtype:
    """Checks the tensors of `linear(x, weight, bias)`, and returns the dtype of its logits."""
    given = {names.x: x, names.weight: weight}
    if bias is not None:
        given[names.bias] = bias
    for name, tensor in given.items():
        check_floats(name, tensor)
        check_device(name, tensor, x.device)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"{names.weight} is {tuple(weight.shape)} and {names.x} {tuple(x.shape)}: "
            "make them (classes, features) and (..., features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{names.bias} is {tuple(bias.shape)}: give it a value for each of {len(weight)} classes"
        )
    device = autocast_device(x)
    if torch.is_autocast_enabled(device) and torch.float64 not in [each.dtype for each in given.values()]:
        return torch.get_autocast_dtype(device)
    for name, tensor in given.items():
        if tensor.dtype != x.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype}: convert it to {x.dtype}, as {names.x} is, or use torch.autocast"
            )
    return x.dtype


def _check_indices(target: Tensor, x: Tensor, x_name: str, dim: int) -> None:
    if x.dim() == 0:
        raise ValueError(f"{x_name} is a scalar: give it a dimension of classes")
    check_tensor("target", target)
    check_device("target", target, x.device)
    if target.dtype not in TARGET.dtypes:
        raise TypeError(
            f"target is {target.dtype}: pass class indices as integers, or for probabilities use "
            f"-(target * log_softmax(logits, {dim})).sum({dim})"
        )


def _name_of(group: Group) -> str:
    """Returns the ops' argument for a process group: its name, or "" for none."""
    if group is None:
        return ""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that has this process, such as group.WORLD, not {group!r}"
        )
    return group.group_name
