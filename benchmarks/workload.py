"""What is timed: our call and PyTorch's, on the same values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.timing import median_seconds
from fused_softmax.reference import relative_error


@dataclass(frozen=True)
class Workload:
    name: str
    ours: Callable[[], Tensor]
    pytorch: Callable[[], Tensor]
    exact: Callable[[], Tensor] | None = None  # for where PyTorch's own result is too rough to check ours

    def milliseconds(self, dtype: torch.dtype, device: torch.device) -> list[float]:
        """Ours and PyTorch's."""
        if relative_error(self.ours(), (self.exact or self.pytorch)()) > torch.finfo(dtype).eps ** 0.5:
            raise SystemExit(f"{self.name} in {dtype}: the two sides disagree, so their times mean nothing")
        return [seconds * 1e3 for seconds in median_seconds([self.ours, self.pytorch], device)]


def gradient(function: Callable[..., Tensor], dout: Tensor, *inputs: Tensor) -> Tensor:
    """Computes that of every input, and returns the first."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, dout)[0]
