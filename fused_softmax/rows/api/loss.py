"""The public losses that have a target. docs/losses.md compares them."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.checks import check_flag, check_floats
from fused_softmax.rows import (  # noqa: F401 (they register rules)
    linear_autograd,
    loss_autograd,
    loss_derivatives,
    ops,
    transforms,
)
from fused_softmax.rows.api.loss_checks import (
    Group,
    LossOptions,
    check_layer_or_logits,
    check_linear,
    check_target,
    check_token_target,
    class_dim,
)
from fused_softmax.rows.api.soft_targets import soft_cross_entropy
from fused_softmax.rows.operations.losses import (
    IGNORE_INDEX,
    NEVER_IGNORED,
    LossReduction,
    PredictionTotals,
    totals_dtype,
)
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
    return_predictions: bool = False,
) -> Any:
    """Returns `torch.nn.functional.cross_entropy`, and stores no probabilities.

    For class indices, the backward pass needs only the logits and four numbers per row. A row that is
    ignored, or whose incoming gradient is 0, gets the gradient 0 even if it holds a NaN. Forward mode and
    higher derivatives work too, except with `group`. For probabilities, the loss is a function under
    `fuse_rows`, so `target` and `weight` get gradients too. They go with neither `group` nor `ignore_index`,
    and the mean divides by the rows.

    Args:
        logits: (classes,), (batch, classes) or (batch, classes, ...), in float16, bfloat16, float32 or
            float64.
        target: Integer class indices, with the shape of `logits` without its classes; or probabilities, with
            the shape of `logits`.
        weight: (classes,): each class's weight in the loss. With class indices it gets no gradient.
        ignore_index: A target with this value adds nothing to the loss.
        reduction: "mean", "sum" or "none". The mean divides by the targets' total weight, and is NaN if
            every row is ignored.
        label_smoothing: From 0 to 1: the part of the target's probability that is spread over all classes.
        scale: A finite number that multiplies the logits.
        softcap: If positive, the scaled logits become `softcap * tanh(logit / softcap)`.
        z_loss: Each row that is not ignored gains this multiple of its squared log-sum-exp.
        dtype: The loss's dtype. By default it is that of `logits`, and under autocast at least float32.
        group: A `torch.distributed` process group over which the classes are sharded, in the order of the
            ranks. Each process passes its own part of `logits` and `weight`, and all of `target`.
        return_predictions: Whether to return each row's most probable class too, from the same pass.

    Returns:
        A scalar, or with `reduction="none"` a tensor with the shape of `logits` without the classes. With
        `return_predictions`, the pair (loss, predictions). Those are int64, one per row: what `argmax` gives,
        or -1 for an ignored row.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, a number is out of range, or `weight` requires a
            gradient.
        IndexError: On the CPU, a target is neither a class nor `ignore_index`. On a GPU, where checking
            would cost a sync, that row's loss is NaN.

    Example:
        >>> import torch
        >>> from fused_softmax import cross_entropy
        >>> logits = torch.tensor([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]])
        >>> cross_entropy(logits, torch.tensor([2, -100]), reduction="none")
        tensor([0.4076, 0.0000])
    """
    # In the order of `LossOptions`, which takes too long to make for every call.
    options = (
        ignore_index,
        reduction,
        label_smoothing,
        scale,
        softcap,
        z_loss,
        dtype,
        group,
        return_predictions,
    )
    if isinstance(target, Tensor) and target.is_floating_point():
        return soft_cross_entropy(logits, target, weight, LossOptions(*options))
    loss, totals, _ = call(_cross_entropy, {"x": logits, "target": target, "weight": weight}, *options)
    return (loss, _predictions(totals)) if return_predictions else loss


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
    return_predictions: bool = False,
) -> Any:
    """Returns the `cross_entropy` of `linear(input, linear_weight, linear_bias)`, without holding its logits.

    The logits exist a block at a time: docs/losses.md has what that costs. `input`, `linear_weight` and
    `linear_bias` get gradients, with no term dropped. The forward pass makes those that it can from the
    logits that it has, so evaluate under `torch.no_grad()`. Forward mode and higher derivatives go by blocks
    too, except with `group`, which refuses them.

    Args:
        input: Hidden states, (..., features), in float16, bfloat16, float32 or float64.
        linear_weight: (classes, features), in the dtype of `input`. Under autocast the two may differ.
        target: Integer class indices, (...).
        linear_bias: (classes,), in the dtype of `input`.
        weight: (classes,): each class's weight in the loss. It gets no gradient.
        ignore_index: A target with this value adds nothing to the loss. None means -100.
        reduction: "mean", "sum" or "none".
        label_smoothing: From 0 to 1: the part of the target's probability that is spread over all classes.
        scale: A finite number that multiplies the logits.
        softcap: If positive, the scaled logits become `softcap * tanh(logit / softcap)`.
        z_loss: Each row that is not ignored gains this multiple of its squared log-sum-exp.
        dtype: The loss's dtype. By default it is the logits', and under autocast at least float32. For a
            16-bit model pass `torch.float32`: a bfloat16 loss has three digits, and a float16 sum overflows.
        group: A `torch.distributed` process group over which the classes are sharded, in the order of the
            ranks. Each process passes its own part of `linear_weight`, `linear_bias` and `weight`.
        return_predictions: Whether to return each row's most probable class too, from the same pass.

    Returns:
        A scalar, or with `reduction="none"` a tensor with the shape of `target`. With `return_predictions`,
        the pair (loss, predictions), as in `cross_entropy`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, a number is out of range, or `weight` requires a
            gradient.
        IndexError: On the CPU, a target is neither a class nor `ignore_index`. On a GPU, where checking
            would cost a sync, that row's loss is NaN.

    Example:
        >>> import torch
        >>> from fused_softmax import linear_cross_entropy
        >>> hidden, head = torch.ones(1, 2), torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
        >>> linear_cross_entropy(hidden, head, torch.tensor([2]))  # the logits are 1, 2 and 3
        tensor(0.4076)
    """
    if ignore_index is None:
        ignore_index = int(IGNORE_INDEX.default)
    options = LossOptions(
        ignore_index, reduction, label_smoothing, scale, softcap, z_loss, dtype, group, return_predictions
    )
    op, arguments = _linear_loss(options, input, linear_weight, linear_bias, target, weight)
    loss, totals, _ = op(**arguments)
    return (loss, _predictions(totals)) if return_predictions else loss


def token_log_probs(
    input: Tensor,
    target: Tensor,
    *,
    linear_weight: Tensor | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = None,
    scale: float = 1.0,
    softcap: float = 0.0,
    return_entropy: bool = False,
    return_predictions: bool = False,
) -> Any:
    """Returns each target's log-probability, as PPO, GRPO and DPO need it, and on request each row's entropy.

    No probabilities are stored. The log-probabilities and the entropies have derivatives of any order, in
    reverse and in forward mode.

    Args:
        input: Logits, (..., classes), or with `linear_weight` hidden states, (..., features). They are
            float16, bfloat16, float32 or float64.
        target: Integer class indices, (...).
        linear_weight: (classes, features). The logits are then `input @ linear_weight.T`, and are made a
            block at a time, as in `linear_cross_entropy`.
        linear_bias: (classes,), which is added to those logits. It needs `linear_weight`.
        ignore_index: A row whose target has this value, such as -100, gets the log-probability 0 and the
            entropy 0, and adds nothing to any gradient. By default no row is ignored.
        scale: A finite number that multiplies the logits, such as 1 / temperature.
        softcap: If positive, the scaled logits become `softcap * tanh(logit / softcap)`.
        return_entropy: Whether to return the entropy of each row's softmax too.
        return_predictions: Whether to return each row's most probable class too, from the same pass.

    Returns:
        The log-probabilities, or a tuple of them and what was asked for, in the order (log-probabilities,
        entropies, predictions). Each has the shape of `target`. The first two are float32 unless `input` is
        float64, and the predictions are as in `cross_entropy`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, or a number is out of range.
        IndexError: On the CPU, a target is neither a class nor `ignore_index`. On a GPU, its
            log-probability is NaN.

    Example:
        >>> import torch
        >>> from fused_softmax import token_log_probs
        >>> token_log_probs(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([2]))
        tensor([-0.4076])
    """
    check_flag("return_entropy", return_entropy)
    check_floats("input", input)
    options = LossOptions(
        ignore_index=NEVER_IGNORED if ignore_index is None else ignore_index,
        reduction=LossReduction.NONE.value,
        smoothing=0.0,
        scale=scale,
        softcap=softcap,
        z_loss=0.0,
        dtype=totals_dtype(input.dtype),
        group=None,
        predicts=return_predictions,
    )
    if linear_weight is None:
        check_layer_or_logits(input, None, linear_bias)
        check_token_target(target, input)
        op, arguments = _loss_of_logits(options, input, input.dim() - 1, target, None)
    else:
        op, arguments = _linear_loss(options, input, linear_weight, linear_bias, target, None)
    if return_entropy:
        arguments["reduction"] = LossReduction.WITH_ENTROPY.value
    losses, totals, _ = op(**arguments)
    further = []
    if return_entropy:
        losses, entropy = losses.unbind(-1)
        further.append(entropy.clone(memory_format=torch.contiguous_format))
    if return_predictions:
        further.append(_predictions(totals))
    return (-losses, *further) if further else -losses


def _predictions(totals: Tensor) -> Tensor:
    return PredictionTotals.within(totals).classes()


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
    check_token_target(target, x)
    linear = dict(x=x, linear_weight=linear_weight, linear_bias=linear_bias, compute=compute)
    return ops.linear_loss, linear | options.arguments(compute, linear_weight.shape[0], target, weight)
