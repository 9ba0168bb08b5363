"""`cross_entropy` for a target of probabilities, as a fused function."""

import torch
from torch import Tensor

from fused_softmax.checks import check_choice, check_device, check_flag, check_floats
from fused_softmax.rows.api.functional import reduce
from fused_softmax.rows.api.fuse.function import fuse_rows
from fused_softmax.rows.api.loss_checks import PUBLIC_REDUCTIONS, LossOptions, class_dim, reduced
from fused_softmax.rows.operations.losses import totals_dtype


def soft_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Tensor | tuple[Tensor, Tensor]:
    """Validates the call, and returns its loss, and the predictions if it asks for them."""
    _check(logits, target, weight, options)
    numbers = options.checked_numbers()
    dtype = options.loss_dtype(torch.promote_types(logits.dtype, target.dtype), target)
    classes = class_dim(logits.dim())
    losses = _row_losses(
        logits.movedim(classes, -1),
        target.movedim(classes, -1),
        weight,
        smoothing=numbers["smoothing"],
        scale=numbers["scale"],
        softcap=numbers["softcap"],
        z_loss=numbers["z_loss"],
    )
    loss = reduced(losses, options.reduction).to(
        dtype
    )  # as in PyTorch, `weight` has no part in a mean's divisor
    if options.predicts:
        return loss, _predictions(logits.detach(), classes, numbers["scale"])
    return loss


def _predictions(logits: Tensor, dim: int, scale: float) -> Tensor:
    """Returns the argmax of the logits, signed as the scale is."""
    if scale == 0:
        logits = logits * 0
    return reduce(logits, "argmin" if scale < 0 else "argmax", dim)


@fuse_rows
def _row_losses(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: float,
    scale: float,
    softcap: float,
    z_loss: float,
) -> Tensor:
    scores = logits.to(totals_dtype(logits.dtype))
    if scale != 1:
        scores = scores * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(logits.shape[-1], 1)
    if weight is not None:
        target = target * weight
    losses = -(target * scores.log_softmax(-1)).sum(-1)
    return losses + z_loss * scores.logsumexp(-1) ** 2 if z_loss else losses


def _check(logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions) -> None:
    check_floats("logits", logits)
    check_floats("target", target)
    check_device("target", target, logits.device)
    if logits.dim() == 0 or target.shape != logits.shape:
        raise ValueError(
            f"target is {target.dtype}, so it holds probabilities, but is {tuple(target.shape)}: give it the "
            f"shape of logits, {tuple(logits.shape)}, or pass class indices as integers"
        )
    if weight is not None:
        check_floats("weight", weight)
        check_device("weight", weight, logits.device)
        classes = logits.shape[class_dim(logits.dim())]
        if weight.shape != (classes,):
            raise ValueError(
                f"weight is {tuple(weight.shape)}: give it a value for each of {classes} classes"
            )
    check_choice("reduction", options.reduction, PUBLIC_REDUCTIONS)
    check_flag("return_predictions", options.predicts)
    if options.ignore_index >= 0:
        raise ValueError("ignore_index needs class indices: for probabilities, make that row's target 0")
    if options.group is not None:
        raise NotImplementedError("group needs class indices: for probabilities, gather the logits first")
