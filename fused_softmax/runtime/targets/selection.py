"""Which target serves the tensors of a device."""

import functools
from contextvars import ContextVar

import torch

from fused_softmax.runtime.targets.cpu import Cpu, native_cpu
from fused_softmax.runtime.targets.gpu import Gpu, GpuTooOld

Target = Cpu | Gpu

# Set while something other than the native CPU path, such as the emulator, serves CPU tensors.
cpu_stand_in: ContextVar[Target | None] = ContextVar("cpu_stand_in", default=None)


class UnsupportedDevice(ValueError):
    """A device is neither the CPU nor an NVIDIA GPU."""


def target_of(device: torch.device) -> Target:
    """Returns the target that runs the kernels for tensors on `device`."""
    if device.type == "cpu":
        return cpu_stand_in.get() or native_cpu()
    if device.type == "cuda" and torch.version.hip is None:
        return cuda_gpu(torch.cuda.current_device() if device.index is None else device.index)
    raise UnsupportedDevice(
        f"device {device} is not supported: move the tensors to the CPU or to an NVIDIA GPU"
    )


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether `target_of` has a target for a tensor's device."""
    try:
        target_of(device)
    except (UnsupportedDevice, GpuTooOld):
        return False
    return True


@functools.cache
def cuda_gpu(index: int) -> Gpu:
    return Gpu.of_device(index)
