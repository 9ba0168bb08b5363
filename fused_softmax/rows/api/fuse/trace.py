"""A finished trace, and how it runs on real tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.formulas.recorder import on_device
from fused_softmax.rows.fused_op import fused_rows


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which the kernel reads or writes a tensor. It has only one for integers."""
    return dtype if dtype.is_floating_point or dtype == torch.bool else torch.int64


class View(NamedTuple):
    """An ATen view that the function takes of an input, such as a slice. PyTorch takes it for us."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    part: int | None = None  # of an operation that returns several views

    def of(self, x: Tensor) -> Tensor:
        # A symbol is contiguous, so its `reshape` arrives as a `view`.
        func = torch.ops.aten.reshape.default if self.func is torch.ops.aten.view.default else self.func
        result = func(x, *self.args, **self.kwargs)
        return result if self.part is None else result[self.part]


class Source(NamedTuple):
    """How one of the op's inputs comes from the `index`th tensor that the function takes or captures."""

    index: int  # type: ignore[assignment]
    views: tuple[View, ...] = ()
    # The dimensions after its last one, up to the columns. Negative for spare ones of size 1.
    missing: int = 0

    def of(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        x = tensors[self.index]
        for view in self.views:
            x = view.of(x)
        for _ in range(abs(self.missing)):
            x = x.unsqueeze(-1) if self.missing > 0 else x.squeeze(-1)
        if x.dtype != stored_dtype(x.dtype):
            x = x.to(stored_dtype(x.dtype))
        return on_device(x, device)


class Returned(NamedTuple):
    """A tensor as the function returns it."""

    dtype: torch.dtype
    drops_columns: bool  # it lacks the last dimension, of size 1, that the op's result has
    shape: Sequence[int] | None  # if it differs from that result's in other dimensions of size 1

    @classmethod
    def like(cls, x: Tensor, from_op: tuple[int, ...]) -> "Returned":
        """For the symbol `x`. Where it can, it holds no size, which a tracer would take for a constant."""
        if tuple(x.shape) == from_op[:-1]:
            return cls(x.dtype, drops_columns=True, shape=None)
        return cls(x.dtype, drops_columns=False, shape=None if tuple(x.shape) == from_op else x.shape)

    def of(self, result: Tensor) -> Tensor:
        if self.drops_columns:
            result = result.squeeze(-1)
        elif self.shape is not None:
            result = result.view(self.shape)
        return result if result.dtype == self.dtype else result.to(self.dtype)


class Trace(NamedTuple):
    program: str
    device: torch.device
    sources: list[Source]
    returned: list[Returned]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Takes the function's tensor arguments, and then the tensors that it captures."""
        inputs = [source.of(tensors, self.device) for source in self.sources]
        results = fused_rows(inputs=inputs, program=self.program)
        return [returned.of(result) for returned, result in zip(self.returned, results, strict=True)]
