"""Launches a spec's kernel on a target, compiling it on first use."""

import functools
import os
import threading
from concurrent.futures import Future
from typing import Any

from fused_softmax.runtime.spec import Kernel, Launch, Spec, Tensors
from fused_softmax.runtime.targets import Target

_COMPILER_STACK_BYTES = 2**26

_compiling = threading.Lock()  # TileLang has global state
os.register_at_fork(  # a child would inherit that state half changed
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def bind(target: Target, spec: Spec, /, **fixed: Any) -> Launch:
    """Launches a kernel on tensors whose shapes and strides are the same in every call.

    Between them, `fixed` and a call's tensors name exactly the kernel's parameters. A meta tensor in `fixed`
    gives the shape and strides through which the kernel sees the tensor of that name.
    """
    kernel, bound = load(target, spec), None

    def launch(tensors: Tensors) -> None:
        nonlocal bound
        bound = bound or kernel(tensors | fixed)
        bound(tensors)

    return launch


def run(target: Target, spec: Spec, arguments: dict[str, Any]) -> None:
    bind(target, spec)(arguments)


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
