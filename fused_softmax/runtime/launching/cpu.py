"""Runs a program on CPU tensors: its generated C++ is built with g++ and called through ctypes."""

import struct
from collections.abc import Sequence

from fused_softmax.runtime.compiling import cpu_code
from fused_softmax.runtime.spec import Arguments, Launch, Spec, Tensors, check_declared


class CpuKernel:
    """A loaded CPU kernel. Besides its program's parameters, it takes `threads`."""

    def __init__(self, spec: Spec, flags: Sequence[str]) -> None:
        self._code = cpu_code.translation(spec)
        self._entry = cpu_code.library(self._code, flags).entry
        self._entry.restype = None

    def __call__(self, arguments: Arguments) -> Launch:
        tensor_names = self._code.tensors
        check_declared({*self._code.scalars, *tensor_names, "threads"}, arguments)
        values = [arguments[name] for name in self._code.scalars]
        for name in tensor_names:
            values += arguments[name].shape
            values += arguments[name].stride()
        words = struct.pack(self._code.word_format, *values)
        pack_addresses = struct.Struct(f"{len(tensor_names)}q").pack
        entry = self._entry
        threads = arguments["threads"]

        def launch(tensors: Tensors) -> None:
            addresses = []
            for name in tensor_names:  # quicker than a comprehension
                addresses.append(tensors[name].data_ptr())
            entry(words, pack_addresses(*addresses), threads)

        return launch
