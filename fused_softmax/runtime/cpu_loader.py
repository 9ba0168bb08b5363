"""Runs a program on CPU tensors: its generated C++ is built with g++ and called through ctypes."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fused_softmax.runtime.cache import cached_json, digest
from fused_softmax.runtime.cxx import build_library
from fused_softmax.runtime.spec import Arguments, Spec

_INCLUDE = Path(__file__).parents[1] / "cpu" / "include"
_FLAGS = (
    *("-O3", "-fopenmp", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math"),  # lets g++ vectorise selections, and changes no result
    "-fno-tree-loop-distribute-patterns",  # or clearing a few vectors becomes a slow memset
)


class CpuKernel:
    """Besides the program's parameters, a call takes `threads`."""

    def __init__(self, spec: Spec, flags: Sequence[str]) -> None:
        generated = cached_json(digest(spec.identity(), "cpu"), lambda: _generate(spec))
        self._tensors, self._scalars = generated["tensors"], generated["scalars"]
        self._pack = struct.Struct(generated["format"]).pack
        self._entry = build_library(generated["source"], _INCLUDE, [*_FLAGS, *flags]).entry
        self._entry.argtypes, self._entry.restype = [ctypes.c_char_p, ctypes.c_int], None

    def __call__(self, arguments: Arguments) -> None:
        words = [arguments[name] for name in self._scalars]
        for name in self._tensors:
            tensor = arguments[name]
            words += (tensor.data_ptr(), *tensor.shape, *tensor.stride())
        self._entry(self._pack(*words), arguments["threads"])

    def bound(self, scalars: Arguments) -> Callable[..., None]:
        """A cheaper call that takes only the tensors, in order, for a program whose tensors are all flat."""
        head = self._pack(*[scalars[name] for name in self._scalars], *[0, 0, 0] * len(self._tensors))
        head = head[: 8 * len(self._scalars)]
        addresses = struct.Struct("q16x" * len(self._tensors)).pack  # no such kernel reads a size or a stride
        entry, most = self._entry, scalars["threads"]
        address, allowed = torch.Tensor.data_ptr, torch.get_num_threads  # looked up once, not at each call
        return lambda *tensors: entry(head + addresses(*map(address, tensors)), min(most, allowed()))


def _generate(spec: Spec) -> dict[str, Any]:
    from fused_softmax.runtime.cpu_source import generate

    return generate(spec.build(), spec.schedule)
