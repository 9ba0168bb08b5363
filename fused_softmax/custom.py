"""Runs a kernel that the user has built from the blocks."""

from typing import Any

import torch

from fused_softmax.runtime.launching import run
from fused_softmax.runtime.spec import Prebuilt
from fused_softmax.runtime.targets import Gpu, target_of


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
