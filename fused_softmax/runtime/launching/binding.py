"""Launches a spec's kernel on a target. Binding starts its compilation, and the first launch waits for it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fused_softmax.runtime.launching import background
from fused_softmax.runtime.launching.cpu import AddressLaunch, CpuKernel
from fused_softmax.runtime.spec import Arguments, Kernel, Launch, Loader, Spec, Tensors

_MAX_LAYOUTS = 64  # that one launch stays bound to. A model's layers, or a server's requests, take turns


class Binding:
    """A kernel's launch. It binds the kernel at the first call, and for each new layout of `varying`."""

    __slots__ = "_arguments_of", "_by_layout", "_spec", "_target", "_varying"

    def __init__(
        self, target: Loader, spec: Spec, arguments_of: Callable[[Tensors], Arguments], varying: Sequence[str]
    ) -> None:
        background.start(target, spec)
        self._target = target
        self._spec = spec
        self._arguments_of = arguments_of
        self._varying = varying
        self._by_layout: dict[Hashable, Launch] = {}

    def __call__(self, tensors: Tensors) -> None:
        layout: tuple[Hashable, ...] = ()
        for name in self._varying:
            x = tensors[name]
            layout += x.shape, x.stride()
        bound = self._by_layout.get(layout)
        if bound is None:
            if len(self._by_layout) >= _MAX_LAYOUTS:
                self._by_layout.clear()
            bound = self._by_layout[layout] = load(self._target, self._spec)(self._arguments_of(tensors))
        bound(tensors)

    def by_address(self, tensors: Tensors) -> AddressLaunch | None:
        """Returns a launch that takes the addresses of such tensors, in their order. Only the CPU has one."""
        kernel = load(self._target, self._spec)
        if not isinstance(kernel, CpuKernel):
            return None
        return kernel.by_address(self._arguments_of(tensors), list(tensors), self._varying)


def bind(target: Loader, spec: Spec, /, varying: Sequence[str] = (), **fixed: Any) -> Launch:
    """Returns a kernel's launch. Only the tensors named in `varying` may change their shapes and strides.

    Between them, `fixed` and a call's tensors name exactly the kernel's parameters. A meta tensor in `fixed`
    gives the shape and strides through which the kernel sees the tensor of that name.
    """
    return Binding(target, spec, lambda tensors: tensors | fixed, varying)


def bind_all(target: Loader, spec: Spec, arguments: Arguments) -> Launch:
    """Like `bind`, where `arguments` alone name the parameters. A call may bring other tensors too."""
    return Binding(target, spec, lambda _: arguments, varying=())


@functools.cache
def load(target: Loader, spec: Spec) -> Kernel:
    """Returns a spec's kernel, once it is compiled and loaded."""
    return background.finish(background.start(target, spec))
