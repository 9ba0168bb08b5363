"""A mask that a model passes to its attention as a description, in place of its elements."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.torch_internals import (
    make_wrapper_subclass,
    mutates_arguments,
    no_torch_function,
    tree_map_only,
)


class LazyMask(Tensor):
    """A (batch, heads or 1, queries, keys) mask with no storage, until a model computes with it.

    It is then additive, like `eager`'s, because that is what a model with its own attention code expects.
    """

    @staticmethod
    def __new__(cls: Any, shape: Any, dtype: torch.dtype, held: Tensor, *_: Any, **__: Any) -> Any:
        return make_wrapper_subclass(cls, shape, dtype=dtype, device=held.device)

    def keeps(self) -> Tensor:
        """The boolean mask, in a shape that broadcasts to this one's."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill_(~self.keeps(), torch.finfo(self.dtype).min)

    def _after(self, func: Any, *args: Any, **kwargs: Any) -> "LazyMask | None":
        """The result of an operation on this mask, if that can stay lazy."""
        return None

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket is torch.ops.aten.to:  # it arrives whole only in inference mode
            return func.decompose(*args, **kwargs or {})
        lazy = args[0]._after(func, *args[1:], **kwargs or {}) if isinstance(args[0], cls) else None
        if lazy is not None:
            return lazy
        if mutates_arguments(func) and isinstance(args[0], cls):
            raise NotImplementedError(f"this model changes its mask in place, with {func}: use 'sdpa' for it")
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)
