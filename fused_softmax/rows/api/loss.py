"""The public losses. docs/losses.md has the meaning of each argument."""

import torch
from torch import Tensor

from fused_softmax.checks import check_device, check_flag, check_floats
from fused_softmax.rows import loss_autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from fused_softmax.rows.api.loss_checks import (
    Group,
    LossOptions,
    check_linear,
    check_target,
    checked_scale,
    class_dim,
)
from fused_softmax.rows.plan.losses import NEVER_IGNORED, totals_dtype
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    group: Group = None,
) -> Tensor:
    """The same as `torch.nn.functional.cross_entropy` with class indices, but it stores no probabilities.

    `logits` is (classes,), (batch, classes) or (batch, classes, ...), and `target` the same without classes.
    """
    options = ignore_index, reduction, label_smoothing, scale, softcap, z_loss, dtype, group
    return call(_cross_entropy, {"x": logits, "target": target, "weight": weight}, *options)[0]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float = 0.0,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    group: Group = None,
) -> Tensor:
    """The `cross_entropy` of `linear(input, linear_weight, linear_bias)`, whose logits are never all held.

    `input` is (..., features), and `target` (...).
    """
    ignore_index = -100 if ignore_index is None else ignore_index
    options = LossOptions(ignore_index, reduction, label_smoothing, scale, softcap, z_loss, dtype, group)
    op, arguments = _linear_loss(options, input, linear_weight, linear_bias, target, weight)
    return op(**arguments)[0]


def token_log_probs(
    input: Tensor,
    target: Tensor,
    *,
    linear_weight: Tensor | None = None,
    scale: float = 1.0,
    softcap: float = 0.0,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability, and on request each row's entropy, in float32 or float64.

    `input` is logits, (..., classes), or with `linear_weight` hidden states, (..., features).
    """
    check_flag("return_entropy", return_entropy)
    check_floats("input", input)
    options = LossOptions(NEVER_IGNORED, "none", 0.0, scale, softcap, 0.0, totals_dtype(input.dtype), None)
    if linear_weight is None:
        check_target(target, input, -1, "input")
        op, arguments = _loss_of_logits(options, input, input.dim() - 1, target, None)
    else:
        op, arguments = _linear_loss(options, input, linear_weight, None, target, None)
    if not return_entropy:
        return -op(**arguments)[0]
    losses, entropy = op(**arguments | {"reduction": "entropy"})[0].unbind(-1)
    return -losses, entropy.clone(memory_format=torch.contiguous_format)


def kl_divergence(logits: Tensor, teacher_logits: Tensor, *, scale: float = 1.0) -> Tensor:
    """KL(teacher || model) of each row of two (..., classes) tensors, in float32 or float64."""
    return call(_kl_divergence, {"x": logits, "teacher": teacher_logits}, scale)[0]


def _cross_entropy(*options: object, x: Tensor, target: Tensor, weight: Tensor | None) -> OpCall:
    check_floats("logits", x)
    check_target(target, x)
    return _loss_of_logits(LossOptions._make(options), x, class_dim(x.dim()), target, weight)


def _loss_of_logits(
    options: LossOptions, x: Tensor, dim: int, target: Tensor, weight: Tensor | None
) -> OpCall:
    return ops.cross_entropy, dict(x=x, dim=dim, **options.arguments(x.dtype, x.shape[dim], target, weight))


def _linear_loss(
    options: LossOptions,
    x: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
) -> OpCall:
    compute = check_linear(x, linear_weight, linear_bias)
    check_target(target, x, -1, "input")
    linear = dict(x=x, linear_weight=linear_weight, linear_bias=linear_bias, compute=compute)
    return ops.linear_loss, linear | options.arguments(compute, linear_weight.shape[0], target, weight)


def _kl_divergence(scale: float, x: Tensor, teacher: Tensor) -> OpCall:
    check_floats("logits", x)
    check_floats("teacher_logits", teacher)
    check_device("teacher_logits", teacher, x.device)
    if x.dim() == 0:
        raise ValueError("logits is a scalar: give it a dimension of classes")
    if teacher.shape != x.shape:
        raise ValueError(
            f"teacher_logits is {tuple(teacher.shape)}: expand or slice it to logits' {tuple(x.shape)}"
        )
    options = dict(dim=x.dim() - 1, dtype=totals_dtype(x.dtype, teacher.dtype), scale=checked_scale(scale))
    return ops.kl_divergence, dict(x=x, teacher=teacher, **options)
