"""Runs a program on CPU tensors: its generated C++ is built with g++ and called through ctypes."""

import struct
from collections.abc import Sequence
from typing import Protocol

from fused_softmax.runtime.compiling import cpu_code
from fused_softmax.runtime.spec import Arguments, Launch, Spec, Tensors, check_declared

_WORD_BYTES = 8


class AddressLaunch(Protocol):
    def __call__(self, addresses: Sequence[int], layouts: Sequence[int] = ()) -> None:
        """Runs a kernel. `layouts` has the shape and then the strides of each varying tensor."""


class CpuKernel:
    """A loaded CPU kernel. Besides its program's parameters, it takes `threads`."""

    def __init__(self, spec: Spec, flags: Sequence[str]) -> None:
        self._code = cpu_code.translation(spec)
        self._entry = cpu_code.library(self._code, flags).entry
        self._entry.restype = None
        self._parameters = {*self._code.scalars, *self._code.tensors, "threads"}
        self._pack_words = struct.Struct(self._code.word_format).pack
        self._pack_addresses = struct.Struct(f"{len(self._code.tensors)}q").pack

    def __call__(self, arguments: Arguments) -> Launch:
        tensor_names = self._code.tensors
        words = self._words(arguments)
        pack_addresses = self._pack_addresses
        entry = self._entry
        threads = arguments["threads"]

        def launch(tensors: Tensors) -> None:
            addresses = []
            for name in tensor_names:  # quicker than a comprehension
                addresses.append(tensors[name].data_ptr())
            entry(words, pack_addresses(*addresses), threads)

        return launch

    def by_address(self, arguments: Arguments, names: list[str], varying: Sequence[str]) -> AddressLaunch:
        """Binds the arguments. `names` must be the program's tensors, and `varying` a run of them."""
        first = names.index(varying[0]) if varying else 0
        if names != self._code.tensors or names[first : first + len(varying)] != list(varying):
            raise TypeError(f"the kernel's tensors are {self._code.tensors}, not {names} around {varying}")
        start = len(self._code.scalars) + sum(2 * arguments[name].dim() for name in names[:first])
        count = sum(2 * arguments[name].dim() for name in varying)
        words = self._words(arguments)
        before, after = words[: start * _WORD_BYTES], words[(start + count) * _WORD_BYTES :]
        pack_layouts = struct.Struct(f"{count}q").pack
        pack_addresses = self._pack_addresses
        entry = self._entry
        threads = arguments["threads"]

        def launch(addresses: Sequence[int], layouts: Sequence[int] = ()) -> None:
            entry(
                before + pack_layouts(*layouts) + after if count else words,
                pack_addresses(*addresses),
                threads,
            )

        return launch

    def _words(self, arguments: Arguments) -> bytes:
        """Packs the scalars, and then each tensor's shape and strides."""
        check_declared(self._parameters, arguments)
        values = [arguments[name] for name in self._code.scalars]
        for name in self._code.tensors:
            values += arguments[name].shape
            values += arguments[name].stride()
        return self._pack_words(*values)
