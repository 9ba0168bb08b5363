"""The public functions. They validate, and leave the rest to the custom ops."""

from typing import Any

import torch

from fused_softmax import ops
from fused_softmax.checks import check_dim, check_dtype, check_tensor
from fused_softmax.planning import DTYPES
from fused_softmax.runtime.spec import Prebuilt
from fused_softmax.runtime.targets import Gpu, run, target_of


def softmax(x: torch.Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The same as `torch.softmax`. With `dtype`, `x` is converted to it first."""
    return _softmax(x, dim, dtype, log=False)


def log_softmax(x: torch.Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The same as `torch.log_softmax`. With `dtype`, `x` is converted to it first."""
    return _softmax(x, dim, dtype, log=True)


def launch(kernel: Any, *arguments: Any) -> None:
    """Runs your own `T.prim_func` on CUDA tensors, or inside `emulate` on CPU tensors.

    Pass every parameter in order, the outputs too.
    """
    from fused_softmax.runtime.lowering import parameter_names

    names = parameter_names(kernel)
    if len(arguments) != len(names):
        raise TypeError(f"the kernel takes {len(names)} arguments ({', '.join(names)}), not {len(arguments)}")
    devices = {value.device for value in arguments if isinstance(value, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"arguments must have tensors on exactly one device, not on {len(devices)}")
    target = target_of(devices.pop())
    if not isinstance(target, Gpu):
        raise ValueError("arguments are CPU tensors: move them to a GPU, or launch inside emulate('sm_80')")
    run(target, Prebuilt(kernel), dict(zip(names, arguments, strict=True)))


def _softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None, log: bool) -> torch.Tensor:
    check_tensor("x", x)
    if dtype is None:
        check_dtype("x", x.dtype, DTYPES)
        dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype  # as PyTorch
    check_dtype("dtype", dtype, DTYPES)
    if x.dtype != dtype and (dtype != torch.float32 or x.dtype not in DTYPES):  # kernels only widen
        x = x.to(dtype)
    return ops.softmax(x, check_dim(dim, x.dim()), dtype, log)
