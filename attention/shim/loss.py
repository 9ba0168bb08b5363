"""flash-attn's cross-entropy, as `fused_softmax.cross_entropy` computes it.

`precomputed_lse` and `inplace_backward` save flash-attn a pass and a buffer. They change no result, and have
no effect here: the LSE is always computed, and the logits are never overwritten.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attention.api.checks import check_rank
from fused_softmax import cross_entropy, fuse_rows, logsumexp
from fused_softmax.checks import check_choice, check_floats

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns each row's float32 loss, and the part of it that is `lse_square_scale * lse ** 2`.

    `logits` is (rows, classes), and with `process_group` this rank's share of the classes. The second result
    has no gradient.
    """
    options = _Options(label_smoothing, logit_scale, lse_square_scale, ignore_index, process_group)
    return options.loss(logits, labels, "none"), options.z_loss(logits, labels, "none")


class CrossEntropyLoss(nn.Module):
    """`cross_entropy_loss` with a `reduction`. It returns the z-loss too only with `return_z_loss`."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.lse_square_scale = lse_square_scale
        self.inplace_backward = inplace_backward
        self.process_group = process_group
        self.return_z_loss = return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        options = _Options(
            self.label_smoothing,
            self.logit_scale,
            self.lse_square_scale,
            self.ignore_index,
            self.process_group,
        )
        loss = options.loss(input, target, self.reduction)
        return (loss, options.z_loss(input, target, self.reduction)) if self.return_z_loss else loss


class _Options(NamedTuple):
    label_smoothing: float
    logit_scale: float
    lse_square_scale: float
    ignore_index: int
    process_group: Any

    def loss(self, logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
        check_floats("logits", logits)
        check_rank("logits", logits, ("rows", "classes"))
        return cross_entropy(
            logits,
            labels,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
            scale=self.logit_scale,
            z_loss=self.lse_square_scale,
            dtype=torch.float32,
            group=self.process_group,
        )

    def z_loss(self, logits: Tensor, labels: Tensor, reduction: str) -> Tensor:
        """Unless it is 0, this takes a second pass over the logits."""
        is_counted = labels != self.ignore_index
        z_losses = torch.zeros_like(labels, dtype=torch.float32)
        if self.lse_square_scale != 0:
            z_losses = torch.where(is_counted, self.lse_square_scale * self._lse(logits.detach()).square(), 0)
        if reduction == "none":
            return z_losses
        return z_losses.sum() / is_counted.sum() if reduction == "mean" else z_losses.sum()

    def _lse(self, logits: Tensor) -> Tensor:
        lse = _scaled_lse(logits, self.logit_scale)
        if self.process_group is None:
            return lse
        shares = [torch.empty_like(lse) for _ in range(dist.get_world_size(self.process_group))]
        dist.all_gather(shares, lse, self.process_group)
        return logsumexp(torch.stack(shares, -1))


@fuse_rows
def _scaled_lse(logits: Tensor, scale: float) -> Tensor:
    return (logits.float() * scale).logsumexp(-1)
