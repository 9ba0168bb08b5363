"""Runs a program on CUDA tensors, on their device and its current stream.

TileLang's own cache is passed by: it needs the program traced first, and fails for good on a damaged entry.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tilelang
import torch

from fused_softmax.runtime.cache import cached_json, digest
from fused_softmax.runtime.cxx import cached_library
from fused_softmax.runtime.lowering import (
    check_nvcc_can_run,
    cuda_options,
    cuda_target,
    parameter_names,
    toolchain,
)
from fused_softmax.runtime.spec import Arguments, Launch, Spec, Tensors, bind_in_order


class CudaKernel:
    def __init__(self, spec: Spec, arch: str) -> None:
        key, func = digest(spec.identity(), arch, toolchain(), "cuda"), functools.cache(spec.build)
        self._names = cached_json(key, lambda: parameter_names(func()))
        library = cached_library(key, lambda path: _compile(func(), arch, path))
        self._module = tilelang.tvm.runtime.load_module(str(library))
        self.main = self._module.main

    def __call__(self, arguments: Arguments) -> Launch:
        launch = bind_in_order(self._names, self.main, arguments)
        first = next(name for name in self._names if isinstance(arguments[name], torch.Tensor))

        def on_its_device(tensors: Tensors) -> None:
            with torch.cuda.device_of(tensors[first]):
                launch(tensors)

        return on_its_device


def _compile(func: Any, arch: str, library: Path) -> None:
    check_nvcc_can_run()
    with _tilelang_settings(TILELANG_DISABLE_CACHE="1", TILELANG_PRINT_ON_COMPILATION="0"):
        kernel = tilelang.JITKernel(
            func, target=cuda_target(arch), execution_backend="tvm_ffi", pass_configs=cuda_options(func)
        )
    kernel.artifact.rt_mod.export_library(str(library))


@contextmanager
def _tilelang_settings(**settings: str) -> Iterator[None]:
    """For a while only, because the user's own kernels share them."""
    earlier = {name: getattr(tilelang.env, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(tilelang.env, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(tilelang.env, name, value)
