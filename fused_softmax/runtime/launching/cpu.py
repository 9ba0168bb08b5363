"""Runs a program on CPU tensors: its generated C++ is built with g++ and called through ctypes."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fused_softmax.runtime.cache.disk import cached_json, digest
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.spec import Arguments, Launch, Spec, Tensors, check_declared, import_with_tilelang

INCLUDE = Path(__file__).parents[2] / "blocks" / "cpu" / "include"
FLAGS = (
    *("-O3", "-fopenmp", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math"),  # lets g++ vectorise selections, and changes no result
    "-fno-tree-loop-distribute-patterns",  # or clearing a few vectors becomes a slow memset
)


class CpuKernel:
    """Besides the program's parameters, it takes `threads`."""

    def __init__(self, spec: Spec, flags: Sequence[str]) -> None:
        self._program = cached_json(digest(spec.identity(), "cpu"), lambda: _generate(spec))
        self._entry = build_library(self._program["source"], INCLUDE, flags).entry
        self._entry.restype = None

    def __call__(self, arguments: Arguments) -> Launch:
        scalars, names = self._program["scalars"], self._program["tensors"]
        check_declared({*scalars, *names, "threads"}, arguments)
        values = [arguments[name] for name in scalars]
        for name in names:
            values += (*arguments[name].shape, *arguments[name].stride())
        words, pack = struct.pack(self._program["format"], *values), struct.Struct("q" * len(names)).pack
        entry, threads = self._entry, arguments["threads"]

        def launch(tensors: Tensors) -> None:
            addresses = []
            for name in names:  # quicker than a comprehension
                addresses.append(tensors[name].data_ptr())
            entry(words, pack(*addresses), threads)

        return launch


def _generate(spec: Spec) -> dict[str, Any]:
    return import_with_tilelang("fused_softmax.runtime.compiling.cpu_source").generate(
        spec.build(), spec.schedule
    )
