"""Launches a spec's kernel on a target, compiling it on first use."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import torch

from fused_softmax.runtime.cpu_loader import CpuKernel
from fused_softmax.runtime.spec import Arguments, Kernel, Spec
from fused_softmax.runtime.targets import Target

_COMPILER_STACK_BYTES = 2**26

_compiling = threading.Lock()  # TileLang has global state
os.register_at_fork(  # a child would inherit that state half changed
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def run(target: Target, spec: Spec, arguments: Arguments) -> None:
    """Arguments that the kernel does not declare are ignored."""
    load(target, spec)(arguments)


class Launcher:
    """Like `run`, for tensors that have the same shapes and strides in every call."""

    def __init__(self, target: Target, spec: Spec, scalars: Arguments) -> None:
        self._kernel, self._scalars, self._words = load(target, spec), scalars, b""

    def __call__(self, tensors: Arguments) -> None:
        kernel = self._kernel
        if not isinstance(kernel, CpuKernel):
            return kernel({**self._scalars, **tensors})
        self._words = self._words or kernel.words({**self._scalars, **tensors})
        kernel.entry(self._words, kernel.addresses(tensors), self._scalars["threads"])


def bind(target: Target, spec: Spec, scalars: Arguments, extents: Mapping[str, int]) -> Callable[..., None]:
    """For a kernel that sees each tensor as the `extents[name]` elements from its first on.

    What this returns takes the tensors alone, in the order of `extents`, which is also the kernel's.
    """
    kernel = load(target, spec)
    if isinstance(kernel, CpuKernel):
        return kernel.bound(scalars)

    def launch(*tensors: torch.Tensor) -> None:
        pairs = zip(extents.items(), tensors, strict=True)
        kernel({**scalars, **{name: tensor.as_strided((size,), (1,)) for (name, size), tensor in pairs}})

    return launch


@functools.cache
def load(target: Target, spec: Spec) -> Kernel:
    """On a thread of its own: TileLang recurses deeply, and must not meet the caller's PyTorch modes."""
    loaded: Future[Kernel] = Future()

    def work() -> None:
        try:
            loaded.set_result(target.load(spec))
        except BaseException as error:
            loaded.set_exception(error)

    with _compiling:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            (thread := threading.Thread(target=work, daemon=True)).start()
        finally:
            threading.stack_size(usual)
        try:
            return loaded.result()
        finally:
            thread.join()  # after an interrupt too
