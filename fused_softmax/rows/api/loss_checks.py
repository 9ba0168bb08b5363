"""Validates the losses' arguments."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_softmax.checks import (
    FLOATS,
    check_choice,
    check_device,
    check_dtype,
    check_floats,
    check_integer,
    check_number,
    check_tensor,
)
from fused_softmax.rows import ops
from fused_softmax.rows.loss_autograd import WEIGHT_HAS_NO_GRADIENT
from fused_softmax.rows.plan.losses import totals_dtype

Group = Any  # a torch.distributed.ProcessGroup, or None

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    scale: float
    softcap: float
    z_loss: float
    dtype: torch.dtype | None
    group: Group

    def arguments(
        self, dtype: torch.dtype, classes: int, target: Tensor, weight: Tensor | None
    ) -> dict[str, Any]:
        """Those that the ops share, for logits of that dtype and with that many classes on this process."""
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        smoothing = check_number("label_smoothing", self.label_smoothing)
        if not 0 <= smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
        if weight is not None:
            _check_weight(weight, target.device, classes)
        if self.dtype is not None:
            check_dtype("dtype", dtype := self.dtype, FLOATS)
        elif torch.is_autocast_enabled("cuda" if target.is_cuda else "cpu"):
            dtype = totals_dtype(dtype)
        arguments = dict(
            target=target.long(),
            weight=weight,
            ignore_index=check_integer("ignore_index", self.ignore_index),
            smoothing=smoothing,
            scale=checked_scale(self.scale),
            softcap=_not_negative("softcap", self.softcap),
            z_loss=_not_negative("z_loss", self.z_loss),
            reduction=self.reduction,
            dtype=dtype,
            group=_name_of(self.group),
            classes=None,
        )
        if self.group is not None:  # last, because the other processes wait for it
            shard = dict(target=arguments["target"], count=classes, group=arguments["group"])
            arguments["classes"] = ops.class_range(**shard)
        return arguments


def class_dim(rank: int) -> int:
    return min(rank - 1, 1)


def checked_scale(scale: Any) -> float:
    scale = check_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return scale


def check_target(target: Tensor, logits: Tensor, dim: int = 1, name: str = "logits") -> None:
    """`dim` is the dimension that the target lacks: 1 or -1."""
    if logits.dim() == 0:
        raise ValueError(f"{name} is a scalar: give it a dimension of classes")
    check_tensor("target", target)
    check_device("target", target, logits.device)
    if target.dtype not in _INDICES:
        raise TypeError(
            f"target is {target.dtype}: pass class indices as integers, or for probabilities use "
            f"-(target * log_softmax(logits, {dim})).sum({dim})"
        )
    expected = list(logits.shape)
    del expected[min(dim, logits.dim() - 1)]
    if list(target.shape) != expected:
        raise ValueError(
            f"target is {tuple(target.shape)}, but {name} of {tuple(logits.shape)} need{'s' * (dim < 0)} "
            f"{tuple(expected)}: {'classes are dimension 1' if dim > 0 else 'one target for each row'}"
        )


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the dtype of the logits."""
    given = {"input": x, "linear_weight": weight} | ({} if bias is None else {"linear_bias": bias})
    for name, tensor in given.items():
        check_floats(name, tensor)
        check_device(name, tensor, x.device)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"linear_weight is {tuple(weight.shape)} and input {tuple(x.shape)}: "
            "make them (classes, features) and (..., features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear_bias is {tuple(bias.shape)}: give it a value for each of {len(weight)} classes"
        )
    device, dtypes = "cuda" if x.is_cuda else "cpu", [tensor.dtype for tensor in given.values()]
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    for name, tensor in given.items():
        if tensor.dtype != x.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype}: convert it to input's {x.dtype}, or use torch.autocast"
            )
    return x.dtype


def _not_negative(name: str, value: Any) -> float:
    value = check_number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and positive, or 0 for none, not {value}")
    return value


def _name_of(group: Group) -> str:
    if group is None:
        return ""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that has this process, such as group.WORLD, not {group!r}"
        )
    return group.group_name


def _check_weight(weight: Tensor, device: torch.device, classes: int) -> None:
    check_floats("weight", weight)
    check_device("weight", weight, device)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight is {tuple(weight.shape)}: give it one value for each of the {classes} classes"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(WEIGHT_HAS_NO_GRADIENT)
