"""What the runtime needs to know about a kernel before it has been built."""

import functools
import gc
import importlib
import threading
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from fused_softmax.runtime.cache.disk import digest, digest_files

Arguments = Mapping[str, Any]
Tensors = dict[str, torch.Tensor]
Launch = Callable[[Tensors], None]
Kernel = Callable[[Arguments], Launch]  # binds a call's arguments, but for its tensors' addresses

_tracing = threading.RLock()  # TileLang's tracer has global state, and its modules import each other


@dataclass(frozen=True)
class Spec:
    """The compile-time choices of one kernel. Equal specs share one compiled kernel.

    `program` is "module:function", a function from the spec to a TileLang program. It is a name
    rather than an import so that a warm cache never loads TileLang.
    """

    program: ClassVar[str]
    schedule: ClassVar[str] = "dynamic"  # how OpenMP distributes a CPU program's tasks

    @property
    def title(self) -> str:
        return type(self).__name__

    def build(self) -> Any:
        module, function = self.program.split(":")
        with _tracing:
            return getattr(import_with_tilelang(module), function)(self)

    def identity(self) -> str:
        """Changes whenever the program that `build` returns could."""
        return digest(self, _package_digest("fused_softmax"), _package_digest(self.program.split(".")[0]))


@dataclass(frozen=True)
class Prebuilt(Spec):
    """A TileLang program that the user has built."""

    func: Any

    def build(self) -> Any:
        return self.func

    def identity(self) -> str:
        from fused_softmax.runtime.compiling.lowering import serialize

        return digest(serialize(self.func), _package_digest("fused_softmax"))


def import_with_tilelang(module: str) -> Any:
    """Imports a module that imports TileLang, on any thread."""
    with _tracing:
        collects = gc.isenabled()
        gc.disable()  # or it would scan all of PyTorch's objects, several times
        try:
            importlib.import_module("fused_softmax.runtime.compiling.tilelang_setup")
            return importlib.import_module(module)
        finally:
            if collects:
                gc.enable()


def check_declared(parameters: Set[str], arguments: Arguments) -> None:
    if arguments.keys() != parameters:
        undeclared, missing = sorted(arguments.keys() - parameters), sorted(parameters - arguments.keys())
        raise TypeError(f"the arguments {undeclared} are not declared, and {missing} are missing")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _package_digest(package: str) -> str:
    return digest_files(Path(importlib.import_module(package).__path__[0]).rglob("*.py"))
