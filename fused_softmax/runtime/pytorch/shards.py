"""From a DTensor to this rank's shard and back, with derivatives of every order.

The backward of PyTorch's `from_local` leaves autograd's graph whenever it must redistribute a gradient, so
a higher derivative silently loses terms. Here each direction's backward is the other direction. A compiled
program has only first derivatives, and keeps PyTorch's functions, which its tracer knows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Distribution(NamedTuple):
    """How the ranks' tensors make up a DTensor."""

    mesh: Any
    placements: Sequence[Any]
    shape: torch.Size
    stride: tuple[int, ...]

    def of(self, shard: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor  # here, because it takes a second

        return DTensor.from_local(shard, self.mesh, self.placements, shape=self.shape, stride=self.stride)


def to_shard(x: Any, grad_placements: Sequence[Any]) -> Tensor:
    """Returns this rank's part of the DTensor `x`. Its gradients make up one with `grad_placements`."""
    if torch.compiler.is_compiling():
        return x.to_local(grad_placements=grad_placements)
    return _ToShard.apply(x, Distribution(x.device_mesh, grad_placements, x.shape, x.stride()))


def from_shard(shard: Tensor, distribution: Distribution) -> Any:
    """Returns the DTensor of which `shard` is this rank's part."""
    if torch.compiler.is_compiling():
        return distribution.of(shard)
    return _FromShard.apply(shard, distribution)


class _ToShard(torch.autograd.Function):
    """`distribution` is the gradient's. Where that is a partial sum, every rank gets all of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Any, distribution: Distribution) -> Tensor:
        from torch.distributed.tensor import Replicate

        ctx.distribution = distribution
        ctx.set_materialize_grads(False)
        placements = [Replicate() if each.is_partial() else each for each in distribution.placements]
        if tuple(placements) != x.placements:
            x = x.redistribute(distribution.mesh, placements)
        shard = x.to_local()
        return shard.view_as(shard)  # autograd marks the tensor that it gets, which must not be the DTensor's

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        like = torch.empty_permuted(ctx.distribution.shape, grad.dim_order(), device="meta")
        return _FromShard.apply(grad, ctx.distribution._replace(stride=like.stride())), None


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, distribution: Distribution) -> Tensor:
        ctx.distribution = distribution
        ctx.set_materialize_grads(False)
        return distribution.of(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        return _ToShard.apply(grad, ctx.distribution), None
