"""Runs a program's launches in the emulator, from the host code that a real GPU's launches come from."""

import functools
import math
from collections import Counter

import torch

from fused_softmax.emulator.driver import check_launch, encode_tensor_map
from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.machine import Executable, Schedule
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.compiling import cuda_code
from fused_softmax.runtime.launching.cuda.host import (
    WORD_BYTES,
    HostProgram,
    KernelCall,
    TensorMap,
    UnsupportedHostCode,
)
from fused_softmax.runtime.spec import Arguments, Launch, Spec, Tensors
from fused_softmax.runtime.targets import Gpu

traffic: Counter[str] = Counter()  # the global bytes that all launches have moved, by parameter name


class Program:
    """A GPU program's host code, and its kernels ready to interpret."""

    def __init__(self, host: HostProgram, ptx: str) -> None:
        if any(launch.cooperative for launch in host.launches):
            raise EmulationError("unsupported: a cooperative launch")
        self.host = host
        names = {launch.kernel for launch in host.launches}
        self.executables = {name: Executable(PtxKernel(ptx, name)) for name in names}

    def block_needs(self) -> tuple[int, int]:
        """Returns the threads and shared bytes of the last launch's blocks."""
        name, geometry = self.host.last_block()
        kernel = self.executables[name].kernel
        return math.prod(geometry.block), kernel.shared_bytes(geometry.dynamic_shared_bytes)

    def bind(self, gpu: Gpu, schedule: Schedule, arguments: Arguments) -> Launch:
        calls = self.host.bind(arguments)
        names = self.host.tensors
        views = {name: arguments[name] for name in names if arguments[name].is_meta}
        for call in calls:
            check_launch(gpu, self.executables[call.name].kernel, call.geometry)

        def launch(tensors: Tensors) -> None:
            regions = [_addresses(name, tensors[name], views.get(name)) for name in names]
            for call in calls:
                executable = self.executables[call.name]
                params = _pack(executable.kernel, call, tensors)
                moved = executable.run(call.geometry, params, regions, schedule)
                traffic.update(dict(zip(names, moved, strict=True)))

        return launch


@functools.cache
def program_of(spec: Spec, arch: str) -> Program:
    translation = cuda_code.translation(spec, arch)
    try:
        host = HostProgram(translation)
    except UnsupportedHostCode as error:
        raise EmulationError(str(error)) from None
    return Program(host, cuda_code.ptx(translation, arch))


def _addresses(name: str, tensor: torch.Tensor, view: torch.Tensor | None) -> range:
    """Returns the addresses that a kernel may touch in a tensor, which it may see through a meta `view`."""
    if not tensor.is_cpu or (view is not None and view.dtype != tensor.dtype):
        raise TypeError(f"{name} must be a CPU tensor, of the dtype that it was planned with")
    seen = tensor if view is None else tensor.as_strided(view.shape, view.stride())
    start = seen.data_ptr()
    if seen.numel() == 0:
        return range(start, start)
    last = sum((size - 1) * stride for size, stride in zip(seen.shape, seen.stride(), strict=True))
    return range(start, start + (last + 1) * seen.element_size())


def _pack(kernel: PtxKernel, call: KernelCall, tensors: Tensors) -> bytes:
    """Returns a launch's parameter memory."""
    params = bytearray(kernel.params.end)
    for (address, size), value in zip(kernel.params.variables, call.params, strict=True):
        if isinstance(value, TensorMap):
            value = encode_tensor_map(value, tensors[value.tensor].data_ptr())
        elif isinstance(value, str):
            value = tensors[value].data_ptr().to_bytes(WORD_BYTES, "little")
        params[address : address + size] = value[:size]
    return bytes(params)
