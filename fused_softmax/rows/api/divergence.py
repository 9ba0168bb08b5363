"""The public KL divergence, of logits or of hidden states."""

from typing import Any

from torch import Tensor

from fused_softmax.checks import check_choice, check_device
from fused_softmax.rows import (  # noqa: F401 (they register rules)
    linear_autograd,
    loss_autograd,
    loss_derivatives,
    ops,
    transforms,
)
from fused_softmax.rows.api.checks import check_operand
from fused_softmax.rows.api.loss_checks import PUBLIC_REDUCTIONS, LayerNames, check_layer_or_logits, reduced
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import LOGIT_SCALE, TEACHER, Learned, Side, totals_dtype
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

_NAMES = {
    Side.MODEL: LayerNames("logits"),
    Side.TEACHER: LayerNames("teacher_logits", "teacher_linear_weight", "teacher_linear_bias"),
}


def kl_divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    linear_weight: Tensor | None = None,
    linear_bias: Tensor | None = None,
    teacher_linear_weight: Tensor | None = None,
    teacher_linear_bias: Tensor | None = None,
    scale: float = 1.0,
    reduction: str = "none",
) -> Tensor:
    """Returns KL(teacher || model) for each row, from logits or hidden states, and stores no probabilities.

    Every tensor gets a gradient, so swapping the sides gives the reverse divergence. Forward mode and
    higher derivatives work too. A class to which the teacher gives no probability adds nothing, and a row
    that it masks whole is 0. A class that only the model masks with `-inf` makes the row infinite.

    A side that has a weight starts from hidden states, and its logits are made a block at a time, as in
    `linear_cross_entropy`. The forward pass then makes the gradients if it can, so detach a teacher that
    does not learn, and evaluate under `torch.no_grad()`.

    Args:
        logits: The model's, (..., classes), or with `linear_weight` its hidden states, (..., features). They
            are float16, bfloat16, float32 or float64.
        teacher_logits: The teacher's, or with `teacher_linear_weight` its hidden states. It has the model's
            rows and classes, and may have other features and another dtype.
        linear_weight, teacher_linear_weight: (classes, features), in the dtype of that side's hidden states.
            Under autocast the two may differ.
        linear_bias, teacher_linear_bias: (classes,), in the same dtype. Each needs its side's weight.
        scale: A finite number that multiplies both sides' logits, such as 1 / temperature.
        reduction: "none", or the "mean" or "sum" over the rows. Where a weight learns, those two take fewer
            matrix products than reducing the rows yourself.

    Returns:
        A tensor (...), or for a mean or sum a scalar, in float32 unless an input is float64.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, `logits` is a scalar, or `scale` is not finite.

    Example:
        >>> import torch
        >>> from fused_softmax import kl_divergence
        >>> certain = torch.tensor([[0.0, -torch.inf]])
        >>> kl_divergence(torch.zeros(1, 2), certain)  # log 2
        tensor([0.6931])
        >>> hidden, head = torch.ones(1, 8), torch.ones(2, 8)  # the two logits are equal again
        >>> kl_divergence(hidden, certain, linear_weight=head, reduction="mean")
        tensor(0.6931)
    """
    check_choice("reduction", reduction, PUBLIC_REDUCTIONS)
    if all(x is None for x in (linear_weight, linear_bias, teacher_linear_weight, teacher_linear_bias)):
        return reduced(call(_of_logits, {"x": logits, "teacher": teacher_logits}, scale)[0], reduction)
    arguments = _side(Side.MODEL, logits, linear_weight, linear_bias)
    arguments |= _side(Side.TEACHER, teacher_logits, teacher_linear_weight, teacher_linear_bias)
    check_device("teacher_logits", teacher_logits, logits.device)
    shape = _logits_shape(logits, linear_weight)
    teacher_shape = _logits_shape(teacher_logits, teacher_linear_weight)
    if shape != teacher_shape:
        raise ValueError(
            f"teacher_logits gives logits of {teacher_shape}, and logits gives {shape}: "
            "give both sides the same rows, and slice their weights or logits to the same classes"
        )
    dtype = totals_dtype(logits.dtype, teacher_logits.dtype)
    return ops.linear_divergence(
        **arguments, dtype=dtype, scale=LOGIT_SCALE.checked(scale), reduction=reduction
    )


def _of_logits(scale: float, x: Tensor, teacher: Tensor) -> OpCall:
    check_layer_or_logits(x, None, None, _NAMES[Side.MODEL])
    check_operand(TEACHER, teacher, x.shape, x.device, x_name="logits")
    dtype = totals_dtype(x.dtype, teacher.dtype)
    scale = LOGIT_SCALE.checked(scale)
    return ops.kl_divergence, dict(x=x, teacher=teacher, dim=x.dim() - 1, dtype=dtype, scale=scale)


def _side(side: Side, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> dict[str, Any]:
    """Returns the op's validated arguments for one side."""
    compute = check_layer_or_logits(x, weight, bias, _NAMES[side])
    own = {X.name: x, Learned.WEIGHT.value: weight, Learned.BIAS.value: bias, "compute": compute}
    return {side.named(name): value for name, value in own.items()}


def _logits_shape(x: Tensor, weight: Tensor | None) -> tuple[int, ...]:
    return tuple(x.shape) if weight is None else (*x.shape[:-1], weight.shape[0])
