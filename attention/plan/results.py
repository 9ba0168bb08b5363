"""Allocates a plan's results, and gives them their final shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attention.plan.protocols import Finish
from attention.plan.workload import Side, Workload
from fused_softmax.runtime.launching.pages import allocator

Allocate = Callable[[Tensor], Tensor]  # makes a tensor on the device of its argument


@dataclass(frozen=True)
class Filled:
    """An `Allocate` whose tensors start with one value in every element."""

    allocate: Allocate
    value: float = 0

    def __call__(self, like: Tensor) -> Tensor:
        fresh = self.allocate(like)
        return fresh.fill_(self.value) if self.value else fresh.zero_()  # which PyTorch parses faster


def result_allocator(
    work: Workload, shape: Sequence[int], dtype: torch.dtype, unwritten: float = 0
) -> Allocate:
    """Allocates a result whose tokens are `unwritten` where they are in no sequence, and so in no tile."""
    allocate = allocator(shape, dtype)
    return Filled(allocate, unwritten) if work.is_empty or work.is_packed else allocate


def must_start_as_zeros(work: Workload, side: Side, finish: Finish | None) -> bool:
    """Whether a result with q's or k's tokens has some that neither a kernel nor `finish` writes."""
    if work.is_empty:
        return True
    # A finisher zeroes the tokens before and after all sequences, but not the unused ones between them.
    seqused = work.lengths.seqused_q if side is Side.QUERIES else work.lengths.seqused_k
    return work.is_packed and (finish is None or seqused is not None)


def trimmed(x: Tensor, dim: int) -> Tensor:
    """Returns `x` without the padding of its head dimension."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)


def summed(copies: Tensor) -> Tensor:
    """Returns the sum over the first axis. For a single copy that is a view."""
    return copies[0] if len(copies) == 1 else copies.sum(0)
