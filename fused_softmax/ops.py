"""The row kernels as PyTorch custom ops."""

from typing import Any, NoReturn

import torch

from fused_softmax.planning import execute

torch.library.define("fused_softmax::softmax", "(Tensor x, int dim, ScalarType dtype, bool log) -> Tensor")
softmax = torch.ops.fused_softmax.softmax.default


@torch.library.impl("fused_softmax::softmax", "default")
def _softmax(x: torch.Tensor, dim: int, dtype: torch.dtype, log: bool) -> torch.Tensor:
    return execute("log_softmax" if log else "softmax", x, dim, dtype)


@torch.library.register_fake(softmax)
def _(x: torch.Tensor, dim: int, dtype: torch.dtype, log: bool) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _no_gradient(context: Any, grad: torch.Tensor) -> NoReturn:
    raise NotImplementedError("softmax and log_softmax have no backward: use torch.softmax where x needs one")


torch.library.register_autograd(softmax, _no_gradient)
