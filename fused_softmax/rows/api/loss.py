"""The public cross-entropy."""

import torch
from torch import Tensor

from fused_softmax.checks import (
    check_choice,
    check_device,
    check_floats,
    check_integer,
    check_number,
    check_tensor,
)
from fused_softmax.rows import autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from fused_softmax.runtime.dispatch import call
from fused_softmax.runtime.op import OpCall

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The same as `torch.nn.functional.cross_entropy` with class indices, but it stores no probabilities.

    `logits` is (classes,), (batch, classes) or (batch, classes, ...), and `target` the same without classes.
    """
    tensors = {"x": logits, "target": target, "weight": weight}
    return call(_cross_entropy, tensors, ignore_index, reduction, label_smoothing)[0]


def class_dim(rank: int) -> int:
    return min(rank - 1, 1)


def _cross_entropy(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
) -> OpCall:
    check_floats("logits", x)
    check_target(target, x)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    label_smoothing = check_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    ignore_index = check_integer("ignore_index", ignore_index)
    if weight is not None:
        _check_weight(weight, x)
    autocasts = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    dtype = torch.promote_types(x.dtype, torch.float32) if autocasts else x.dtype
    options = dict(ignore_index=ignore_index, smoothing=label_smoothing, reduction=reduction, dtype=dtype)
    return ops.cross_entropy, dict(
        x=x, target=target.long(), weight=weight, dim=class_dim(x.dim()), **options
    )


def check_target(target: Tensor, logits: Tensor) -> None:
    if logits.dim() == 0:
        raise ValueError("logits is a scalar: give it a dimension of classes")
    check_tensor("target", target)
    check_device("target", target, logits.device)
    if target.dtype not in _INDICES:
        raise TypeError(
            f"target is {target.dtype}: pass class indices as integers, or for probabilities use "
            "-(target * log_softmax(logits, 1)).sum(1)"
        )
    expected = list(logits.shape)
    del expected[class_dim(logits.dim())]
    if list(target.shape) != expected:
        raise ValueError(
            f"target is {tuple(target.shape)}, but logits of {tuple(logits.shape)} need {tuple(expected)}: "
            "classes are dimension 1"
        )


def _check_weight(weight: Tensor, logits: Tensor) -> None:
    check_floats("weight", weight)
    check_device("weight", weight, logits.device)
    classes = logits.shape[class_dim(logits.dim())]
    if weight.shape != (classes,):
        raise ValueError(
            f"weight is {tuple(weight.shape)}: give it one value for each of the {classes} classes"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(autograd.WEIGHT_HAS_NO_GRADIENT)
