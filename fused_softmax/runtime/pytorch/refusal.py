"""A gradient that does not exist, as an op that raises.

Kernels import the row operations' descriptors, and those import this. So it imports no planner or launcher,
whose every edit would retranslate them.
"""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from fused_softmax.runtime.pytorch.schema import SchemaType, define_op, parameters_of


def refused(grad: Tensor, shape: Sequence[int], message: str) -> Tensor:
    """Stands for a gradient that does not exist. It raises when it is computed, not when it is traced."""
    if is_dtensor(grad):
        grad = grad.to_local()  # type: ignore[attr-defined]
    return _refuse(grad, message).expand(shape)


def is_dtensor(x: Tensor) -> bool:
    return type(x).__name__ == "DTensor"  # importing the class would take a second


def _raise(grad: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


_refuse = define_op(
    "refuse",
    parameters_of(grad=SchemaType.TENSOR, message=SchemaType.STR),
    results=1,
    real=_raise,
    fake=lambda grad, message: grad.new_empty((), dtype=torch.float32),
)
torch.library.register_vmap(_refuse, lambda info, dims, *arguments: (_refuse(*arguments), None))
