"""A call's arguments and results, with symbols or real tensors in the places of its tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]

    def tensor_names(self, function: str) -> list[str]:
        """Returns what errors call each of the `tensors`."""
        named = [*enumerate(self.args), *self.kwargs.items()]
        return [f"argument {key} of {function}" for key, value in named if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        """Returns the call with other tensors, in order."""
        remaining = iter(tensors)

        def replaced(value: Any) -> Any:
            if isinstance(value, Tensor):
                return next(remaining)
            # The recorder tells floats apart by identity, and the function may have the same literal.
            return value * 1.0 if type(value) is float else value

        args = tuple([replaced(value) for value in self.args])
        return Call(args, {key: replaced(value) for key, value in self.kwargs.items()})


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Returns the call's device. As in PyTorch, a tensor without dimensions may be on the CPU."""
    return next((x.device for x in tensors if x.dim() > 0 or not x.is_cpu), tensors[0].device)


def flattened(function: str, returned: Any) -> list[Tensor]:
    """Returns the tensors that a function has returned."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(each, Tensor) for each in results):
        kinds = ", ".join(type(each).__name__ for each in results)
        raise TypeError(f"{function} must return a tensor or a tuple of tensors, not ({kinds})")
    return results


def like_returned(returned: Any, results: Sequence[Tensor]) -> Any:
    """The inverse of `flattened`: returns the results in the same kind of container."""
    if isinstance(returned, Tensor):
        return results[0]
    is_named_tuple = hasattr(returned, "_fields")
    return type(returned)(*results) if is_named_tuple else type(returned)(results)
