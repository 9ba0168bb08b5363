"""One attention call, after validation."""

from dataclasses import dataclass

import torch

MAX_HEAD_DIM = 256
MAX_LENGTH = 10**9
UNBOUNDED = 2**30  # a window's reach that no sequence exceeds, and that keeps positions within int32


@dataclass(frozen=True)
class Problem:
    """Tensors are (batch, seq, heads, dim). A query sees `left` keys before its diagonal, `right` after."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    left: int
    right: int
