"""The ATen operations of torch.nn that work along a row, written in terms of simpler ones.

Each takes the recorder and then ATen's own arguments.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor

from fused_softmax.formulas.rewrites import where

if TYPE_CHECKING:
    from fused_softmax.rows.api.fuse.recorder import RowRecorder

_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reduction


def _check_unreduced(recorder: "RowRecorder", loss: str, reduction: int) -> None:
    if reduction != _NONE:
        recorder.refuse(f"{loss} across rows", "pass reduction='none', and combine rows outside")


def _nll_loss(
    recorder: "RowRecorder",
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> tuple[Tensor, Tensor]:
    """PyTorch drops the second result, which would be the total weight."""
    _check_unreduced(recorder, "nll_loss", reduction)
    is_ignored = target == ignore_index
    weighted = x if weight is None else x * weight
    picked = weighted.gather(-1, where(is_ignored, 0, target).unsqueeze(-1)).squeeze(-1)
    losses = where(is_ignored, 0.0, -picked)
    return losses, losses


def _mse_loss(recorder: "RowRecorder", x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    _check_unreduced(recorder, "mse_loss", reduction)
    return (x - target) ** 2


def _binary_cross_entropy(
    recorder: "RowRecorder",
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    _check_unreduced(recorder, "binary_cross_entropy_with_logits", reduction)
    log_p = F.logsigmoid(logits)
    if positive_weight is not None:
        log_p = log_p * ((positive_weight - 1) * target + 1)
    losses = (1 - target) * logits - log_p
    return losses if weight is None else losses * weight


def _layer_norm(
    recorder: "RowRecorder",
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if len(shape) != 1:
        recorder.refuse("layer_norm across rows", "normalise over the last dimension alone")
    mean = x.mean(-1, keepdim=True)
    inverse_deviation = (x.var(-1, correction=0, keepdim=True) + epsilon).rsqrt()
    result = (x - mean) * inverse_deviation
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.to(x.dtype), mean, inverse_deviation


def _var_mean(
    recorder: "RowRecorder", x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _aminmax(
    recorder: "RowRecorder", x: Tensor, *, dim: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.amax(dim, keepdim)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "nll_loss_forward": _nll_loss,
    "mse_loss": _mse_loss,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "native_layer_norm": _layer_norm,
    "var_mean": _var_mean,
    "aminmax": _aminmax,
}
