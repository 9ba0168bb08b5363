"""What the runtime needs to know about a kernel before it has been built."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from fused_softmax.runtime.cache import digest, digest_files

Arguments = Mapping[str, Any]
Tensors = dict[str, torch.Tensor]
Launch = Callable[[Tensors], None]
Kernel = Callable[[Arguments], Launch]  # binds a call's arguments, but for its tensors' addresses


@dataclass(frozen=True)
class Spec:
    """The compile-time choices of one kernel. Equal specs share one compiled kernel.

    `program` is "module:function", a function from the spec to a TileLang program. It is a name
    rather than an import so that a warm cache never loads TileLang.
    """

    program: ClassVar[str]
    schedule: ClassVar[str] = "dynamic"  # how OpenMP distributes a CPU program's tasks

    def build(self) -> Any:
        module, function = self.program.split(":")
        return getattr(importlib.import_module(module), function)(self)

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
        from fused_softmax.runtime.lowering import serialize

        return digest(serialize(self.func), _package_digest("fused_softmax"))


def check_declared(parameters: Set[str], arguments: Arguments) -> None:
    if arguments.keys() != parameters:
        undeclared, missing = sorted(arguments.keys() - parameters), sorted(parameters - arguments.keys())
        raise TypeError(f"the arguments {undeclared} are not declared, and {missing} are missing")


def bind_in_order(names: Sequence[str], function: Callable[..., None], arguments: Arguments) -> Launch:
    """A GPU's `Kernel`, for a host function that takes all its parameters in order, tensors as tensors."""
    check_declared(set(names), arguments)
    places = [(index, name) for index, name in enumerate(names) if isinstance(arguments[name], torch.Tensor)]
    scalars = [None if isinstance(x := arguments[name], torch.Tensor) else x for name in names]
    views = [(index, x.shape, x.stride()) for index, name in places if (x := arguments[name]).is_meta]

    def launch(tensors: Tensors) -> None:
        values: list[Any] = scalars.copy()
        for index, name in places:
            values[index] = tensors[name]
        for index, shape, strides in views:
            values[index] = values[index].as_strided(shape, strides)
        function(*values)

    return launch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _package_digest(package: str) -> str:
    return digest_files(Path(importlib.import_module(package).__path__[0]).rglob("*.py"))
