"""What the ops' rules for `torch.func.vmap` share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.spec import Tensors


@dataclass(frozen=True)
class Batch:
    """`size` calls of an op. The tensors in `mapped` have one for each call, along their first dimension."""

    op: Op
    size: int
    arguments: dict[str, Any]
    mapped: Tensors

    def stacked(self, name: str) -> Tensor:
        """A tensor with the mapped dimension first, whether it had one or not."""
        x = self.arguments[name]
        return self.mapped[name] if name in self.mapped else x.expand(self.size, *x.shape)

    def call(self, tensors: Tensors, **changes: Any) -> Any:
        return self.op(**self.op.with_tensors(self.arguments, tensors) | changes)

    def one_by_one(self) -> Any:
        if self.size == 0:
            samples = {name: x.new_empty(x.shape[1:]) for name, x in self.mapped.items()}
            like = self.op.fake(**self.op.with_tensors(self.arguments, samples))
            return like[None][:0] if isinstance(like, Tensor) else tuple(x[None][:0] for x in like)
        each = [self.call({name: x[i] for name, x in self.mapped.items()}) for i in range(self.size)]
        if isinstance(each[0], Tensor):
            return torch.stack(each)
        return tuple(map(torch.stack, zip(*each, strict=True)))


def register_vmap(op: Op, rule: Callable[[Batch], Any]) -> None:
    """`rule` returns the results with the mapped dimension first."""

    def kernel(info: Any, dims: tuple[Any, ...], *values: Any) -> tuple[Any, Any]:
        tensors, axes = op.tensors_in(arguments := op.named(values)), op.tensors_in(op.named(dims))
        mapped = {name: tensors[name].movedim(axis, 0) for name, axis in axes.items() if axis is not None}  # type: ignore[call-overload]
        if shared := [name for name in op.mutated if name not in mapped]:
            raise NotImplementedError(f"under vmap, every call would write to one {shared[0]}: map it too")
        results = rule(Batch(op, info.batch_size, arguments, mapped))
        return results, 0 if isinstance(results, Tensor) else (0,) * len(results)

    torch.library.register_vmap(op.overload, kernel)
