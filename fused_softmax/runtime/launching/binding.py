"""Launches a spec's kernel on a target. Binding starts its compilation, and the first launch waits for it."""

import functools
from collections.abc import Callable
from typing import Any

from fused_softmax.runtime.launching import background
from fused_softmax.runtime.spec import Arguments, Kernel, Launch, Loader, Spec, Tensors


def bind(target: Loader, spec: Spec, /, **fixed: Any) -> Launch:
    """Returns a kernel's launch, for tensors whose shapes and strides are the same in every call.

    Between them, `fixed` and a call's tensors name exactly the kernel's parameters. A meta tensor in `fixed`
    gives the shape and strides through which the kernel sees the tensor of that name.
    """
    return _bind(target, spec, lambda tensors: tensors | fixed)


def bind_all(target: Loader, spec: Spec, arguments: Arguments) -> Launch:
    """Like `bind`, where `arguments` alone name the parameters. A call may bring other tensors too."""
    return _bind(target, spec, lambda _: arguments)


@functools.cache
def load(target: Loader, spec: Spec) -> Kernel:
    """Returns a spec's kernel, once it is compiled and loaded."""
    return background.finish(background.start(target, spec))


def _bind(target: Loader, spec: Spec, arguments_of: Callable[[Tensors], Arguments]) -> Launch:
    background.start(target, spec)
    bound = None

    def launch(tensors: Tensors) -> None:
        nonlocal bound
        if bound is None:
            bound = load(target, spec)(arguments_of(tensors))
        bound(tensors)

    return launch
