"""What the shortcuts share. They serve a plain softmax and a plain decode step on the CPU.

Those calls can be so small that the general way to a plan costs several times their kernel. A *shortcut* is
a plan of one launch, reduced to an allocation and a call by address. Its caller reads each tensor once, with
no loop and no dictionary, and goes the general way wherever there is no shortcut.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled

from fused_softmax.runtime.pytorch.dispatch import is_constant, remember

Shortcut = Callable[..., Tensor | None]  # returns None to send a call the general way


def is_plain_on_cpu(x: Any) -> bool:
    """Whether a CPU kernel can read `x` where it is, and autograd has no interest in it.

    It raises RuntimeError for a tensor that has no memory of its own.
    """
    return (
        type(x) is Tensor
        and x.is_cpu
        and not (x.is_neg() or (x.requires_grad and is_grad_enabled()))
        and x.untyped_storage().data_ptr() != 0
    )


def new_shortcut(key: Hashable, options: tuple[Any, ...], make: Callable[[], Shortcut | None]) -> Shortcut:
    """Returns `make()`, or if there is no shortcut one that declines. Either goes in the cache of plans."""
    if not is_constant(options):
        return _decline
    return remember(key, make() or _decline)


def _decline(*_: Any) -> None:
    return None
