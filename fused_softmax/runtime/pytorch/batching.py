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
    """`size` calls of an op. The tensors in `mapped` have one entry per call, along their first dimension."""

    op: Op
    size: int
    arguments: dict[str, Any]
    mapped: Tensors

    def stacked(self, name: str) -> Tensor:
        """Returns a tensor argument with the mapped dimension first, whether it had one or not."""
        if name in self.mapped:
            return self.mapped[name]
        x = self.arguments[name]
        return x.expand(self.size, *x.shape)

    def call(self, tensors: Tensors, **changes: Any) -> Any:
        """Calls the op once, with these tensors and scalars in place of the batch's."""
        return self.op(**self.op.with_tensors(self.arguments, tensors) | changes)

    def one_by_one(self) -> Any:
        """Makes each of the calls, and stacks their results. This rule fits any op."""

        def call(index: int) -> Any:
            return self.call({name: x[index] for name, x in self.mapped.items()})

        def fake() -> Any:
            samples = {name: x.new_empty(x.shape[1:]) for name, x in self.mapped.items()}
            return self.op.fake(**self.op.with_tensors(self.arguments, samples))

        return stack_results(self.size, call, fake)


def stack_results(size: int, call: Callable[[int], Any], fake: Callable[[], Any]) -> Any:
    """Stacks the results of `size` calls. Where there are none, `fake` gives the shapes that one has."""
    if size == 0:
        like = fake()
        if isinstance(like, Tensor):
            return like.new_empty((0, *like.shape))
        return tuple(x.new_empty((0, *x.shape)) for x in like)
    results = [call(index) for index in range(size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple(map(torch.stack, zip(*results, strict=True)))


def register_vmap(op: Op, rule: Callable[[Batch], Any]) -> None:
    """Gives an op its rule for `vmap`, which returns the results with the mapped dimension first."""

    def kernel(info: Any, in_dims: tuple[Any, ...], *values: Any) -> tuple[Any, Any]:
        arguments = op.named(values)
        tensors = op.tensors_in(arguments)
        dims: dict[str, Any] = op.tensors_in(op.named(in_dims))  # they are laid out like the arguments
        mapped = {name: tensors[name].movedim(dim, 0) for name, dim in dims.items() if dim is not None}
        for name in op.mutated:
            if name not in mapped:
                raise NotImplementedError(f"under vmap, every call would write to one {name}: map it too")
        results = rule(Batch(op, info.batch_size, arguments, mapped))
        out_dims = 0 if isinstance(results, Tensor) else (0,) * len(results)
        return results, out_dims

    torch.library.register_vmap(op.overload, kernel)
