"""What the runtime needs to know about a kernel before it has been built."""

import gc
import importlib
import threading
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Literal, Protocol

import torch

Arguments = Mapping[str, Any]  # a kernel's scalars and tensors, by parameter name
Tensors = dict[str, torch.Tensor]
Launch = Callable[[Tensors], None]
Kernel = Callable[[Arguments], Launch]  # binds a call's arguments, except for its tensors' addresses
OpenMpSchedule = Literal["static", "dynamic", "serial"]  # "serial" is for a single thread

_tracing = threading.RLock()  # TileLang's tracer has global state, and its modules import each other


@dataclass(frozen=True)
class Spec:
    """The compile-time choices of one kernel. Equal specs share one compiled kernel.

    `program` is "module:function", a function from the spec to a TileLang program. It is a name
    rather than an import so that a warm cache never loads TileLang.
    """

    program: ClassVar[str]
    schedule: ClassVar[OpenMpSchedule] = "dynamic"  # how threads share a CPU program's tasks

    @property
    def title(self) -> str:
        """The kernel's name in the progress line."""
        return type(self).__name__

    def build(self) -> Any:
        """Traces the TileLang program, and returns its `PrimFunc`."""
        module, function = self.program.split(":")
        with _tracing:
            return getattr(import_with_tilelang(module), function)(self)

    def serialized(self) -> str:
        """Returns the choices as text, which is the same in every process. It is part of the cache's key."""
        return repr(self)

    def program_modules(self) -> list[str]:
        """Returns the modules that `build` imports by name. A program that names further ones extends it."""
        module, _ = self.program.split(":")
        return [module]


@dataclass(frozen=True)
class Prebuilt(Spec):
    """A TileLang program that the user has built."""

    func: Any

    def build(self) -> Any:
        return self.func

    def serialized(self) -> str:
        return import_with_tilelang("tilelang").tvm.ir.save_json(self.func)

    def program_modules(self) -> list[str]:
        return []


class Loader(Protocol):
    """All that launching needs of a target. Equal loaders share their loaded kernels."""

    def __hash__(self) -> int: ...

    def load(self, spec: Spec) -> Kernel: ...


def import_with_tilelang(module: str) -> ModuleType:
    """Imports a module that imports TileLang, on any thread."""
    with _tracing:
        was_collecting = gc.isenabled()
        gc.disable()  # or it would scan all of PyTorch's objects, several times
        try:
            importlib.import_module("fused_softmax.runtime.compiling.tilelang_setup")
            return importlib.import_module(module)
        finally:
            if was_collecting:
                gc.enable()


def check_declared(parameters: Set[str], arguments: Arguments) -> None:
    """Raises TypeError unless the arguments' names are exactly the parameters."""
    if arguments.keys() != parameters:
        undeclared = sorted(arguments.keys() - parameters)
        missing = sorted(parameters - arguments.keys())
        raise TypeError(f"the arguments {undeclared} are not declared, and {missing} are missing")


def dtype_name(dtype: torch.dtype) -> str:
    """Returns TileLang's name for a dtype: "float16" for `torch.float16`."""
    return str(dtype).removeprefix("torch.")
