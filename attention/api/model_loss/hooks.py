"""Gradient hooks on lazy logits. They run, since FSDP relies on that, but cannot use the gradient.

The loss makes none for the logits. A hook that scaled or clipped `None` instead would train another model.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_softmax.torch_internals import make_wrapper_subclass, no_torch_function


def missing_gradient_error() -> NotImplementedError:
    return NotImplementedError(
        "under patch_loss the loss makes no gradient for the logits, so a hook or retain_grad cannot have "
        "it: use the gradient of the hidden states, or remove the patch"
    )


class _MissingGradient(Tensor):
    """Has a gradient's shape and dtype, and refuses every operation."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise missing_gradient_error()


def without_gradient(logits: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Callable[[object], None]:
    """Returns the hook to register on `logits` in place of `hook`."""
    missing = make_wrapper_subclass(_MissingGradient, logits.shape, dtype=logits.dtype, device=logits.device)

    def run(_: object) -> None:
        replacement = hook(missing)
        if replacement is not None and replacement is not missing:
            raise missing_gradient_error()

    return run
