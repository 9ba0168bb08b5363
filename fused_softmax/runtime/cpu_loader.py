"""Runs a program on CPU tensors: its generated C++ is built with g++ and called through ctypes."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fused_softmax.runtime.cache import cached_json, digest
from fused_softmax.runtime.cxx import build_library
from fused_softmax.runtime.spec import Arguments, Spec

INCLUDE = Path(__file__).parents[1] / "blocks" / "cpu" / "include"
FLAGS = (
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
        self._pack_addresses = struct.Struct("q" * len(self._tensors)).pack
        self.entry = build_library(generated["source"], INCLUDE, flags).entry
        self.entry.restype = None

    def __call__(self, arguments: Arguments) -> None:
        self.entry(self.words(arguments), self.addresses(arguments), arguments["threads"])

    def words(self, arguments: Arguments) -> bytes:
        words = [arguments[name] for name in self._scalars]
        for name in self._tensors:
            words += (*arguments[name].shape, *arguments[name].stride())
        return self._pack(*words)

    def addresses(self, arguments: Arguments) -> bytes:
        return self._pack_addresses(*[arguments[name].data_ptr() for name in self._tensors])

    def bound(self, scalars: Arguments) -> Callable[..., None]:
        """A cheaper call that takes only the tensors, in order, for a program whose tensors are all flat."""
        unread = [0, 0] * len(self._tensors)  # their sizes and strides
        words = self._pack(*[scalars[name] for name in self._scalars], *unread)
        entry, pack, most = self.entry, self._pack_addresses, scalars["threads"]
        address, allowed = torch.Tensor.data_ptr, torch.get_num_threads  # looked up once, not at each call
        return lambda *tensors: entry(words, pack(*map(address, tensors)), min(most, allowed()))


def _generate(spec: Spec) -> dict[str, Any]:
    from fused_softmax.runtime.cpu_source import generate

    return generate(spec.build(), spec.schedule)
