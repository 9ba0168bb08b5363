"""Runs a program on CUDA tensors, on their device and its current stream."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any

import torch

from fused_softmax.runtime.cuda import code, driver
from fused_softmax.runtime.cuda.host import HostProgram, KernelCall, TensorMap, UnsupportedHostCode
from fused_softmax.runtime.spec import Arguments, Kernel, Launch, Spec, Tensors
from fused_softmax.torch_internals import current_stream_getter


def load(spec: Spec, arch: str) -> Kernel:
    """It leaves the driver alone until the first launch, so it needs no GPU."""
    translation = code.translation(spec, arch)
    try:
        host = HostProgram(translation)
    except UnsupportedHostCode:
        return _on_tilelangs_runtime(spec.build(), arch)
    return CudaKernel(host, code.cubin(translation, arch))


class CudaKernel:
    def __init__(self, host: HostProgram, cubin: bytes) -> None:
        self._host, self._cubin = host, cubin
        self._function = functools.cache(self._load_function)

    def __call__(self, arguments: Arguments) -> Launch:
        calls, first = self._host.bind(arguments), self._host.tensors[0]
        by_device: dict[int, list[Launch]] = {}

        def launch(tensors: Tensors) -> None:
            if (device := tensors[first].get_device()) not in by_device:
                by_device[device] = [self._prepare(call, device) for call in calls]
            for each in by_device[device]:
                each(tensors)

        return launch

    def _prepare(self, call: KernelCall, device: int) -> Launch:
        function = self._function(
            device, call.name, call.geometry.dynamic_shared_bytes, call.geometry.cluster
        )
        return _launcher(function, call, device)

    def _load_function(self, device: int, *kernel: Any) -> c_void_p:
        return driver.inside(driver.primary_context(device), driver.load_function, self._cubin, *kernel)


class _Params:
    """A kernel's parameters, laid out so that a launch rewrites only what depends on an address."""

    def __init__(self, params: list[bytes | str | TensorMap]) -> None:
        maps = list(dict.fromkeys(each for each in params if isinstance(each, TensorMap)))
        scalars = list(dict.fromkeys(each for each in params if isinstance(each, bytes)))
        self.tensors = list(dict.fromkeys(each for each in params if isinstance(each, str)))
        self.words = (ctypes.c_uint64 * (len(self.tensors) + len(scalars)))()
        self.words[len(self.tensors) :] = [int.from_bytes(each, "little") for each in scalars]
        self._maps = ctypes.create_string_buffer((size := driver.TENSOR_MAP_BYTES) * (len(maps) + 1))
        first_word, first_map = ctypes.addressof(self.words), -(-ctypes.addressof(self._maps) // size) * size
        places: dict[Any, int] = {
            each: first_word + 8 * at for at, each in enumerate((*self.tensors, *scalars))
        }
        places |= {each: first_map + size * at for at, each in enumerate(maps)}
        self.encoders = [(each.tensor, driver.tensor_map_encoder(each, places[each])) for each in maps]
        self.pointers = (c_void_p * len(params))(*(places[each] for each in params))


def _launcher(function: c_void_p, call: KernelCall, device: int) -> Launch:
    params, config = _Params(call.params), driver.LaunchConfig.of(call.geometry)
    pack, encoded = struct.Struct("Q" * len(params.tensors)).pack_into, [-1] * len(params.encoders)
    context, current, stream_of = driver.primary_context(device), c_void_p(), current_stream_getter()
    get_current: Callable[[], int] = functools.partial(driver.library().cuCtxGetCurrent, byref(current))
    start = functools.partial(
        driver.library().cuLaunchKernelEx, byref(config), function, params.pointers, None
    )
    in_use = threading.Lock()  # until the driver has copied the parameters

    def enqueue(tensors: Tensors) -> None:
        addresses = []
        for name in params.tensors:  # quicker than a comprehension
            addresses.append(tensors[name].data_ptr())
        pack(params.words, 0, *addresses)
        for at, (name, encode) in enumerate(params.encoders):
            if (address := tensors[name].data_ptr()) != encoded[at]:
                encoded[at] = -1  # in case it fails
                encode(address)
                encoded[at] = address
        config.hStream = stream_of(device)
        if status := start():
            raise driver.failure(f"the launch of {call.name} with {call.geometry}", status)

    def launch(tensors: Tensors) -> None:
        with in_use:
            get_current()
            if current.value == context.value:
                enqueue(tensors)
            else:
                driver.inside(context, enqueue, tensors)

    return launch


def _on_tilelangs_runtime(func: Any, arch: str) -> Kernel:
    """For a user's kernel with a cooperative launch, say. This needs nvcc."""
    import tilelang

    from fused_softmax.runtime.lowering import cuda_options, cuda_target, parameter_names

    kernel = tilelang.compile(func, out_idx=[], target=cuda_target(arch), pass_configs=cuda_options(func))
    names = parameter_names(func)

    def launch(arguments: Tensors) -> None:
        values = [arguments[name] for name in names]
        with torch.cuda.device_of(next(value for value in values if isinstance(value, torch.Tensor))):
            kernel(*values)

    return lambda arguments: launch
