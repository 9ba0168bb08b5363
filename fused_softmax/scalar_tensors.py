"""Reads an option that was given as a tensor of one element.

`torch.jit.trace` keeps the number that was read. So the trace also gets a check, which refuses another.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("fused_softmax", "FRAGMENT")
# TorchScript drops an op whose result is unused, unless it must assume side effects.
_library.define("check_traced(Tensor value, str traced, str name) -> ()", alias_analysis="CONSERVATIVE")


def read_scalar(name: str, value: Tensor) -> Any:
    """Returns the Python number that the option `name` holds."""
    number = value.item()
    if torch.jit.is_tracing():
        torch.ops.fused_softmax.check_traced(value, repr(number), name)
    return number


def _check_traced(value: Tensor, traced: str, name: str) -> None:
    if repr(value.item()) != traced:
        raise ValueError(
            f"{name} is {value.item()}, but torch.jit.trace has kept {traced}: "
            "trace again, or use torch.compile"
        )


_library.impl("check_traced", _check_traced, "CompositeExplicitAutograd")
