"""Sparse attention's key lists on the CPU. A task makes one list."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.key_lists import KeyListWriter, key_list_parameters, list_count
from attention.kernels.common.scoring import Scoring
from attention.kernels.cpu.signature import ON_CPU
from attention.kernels.cpu.specs import CpuKeyLists
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc, program


def key_lists(spec: CpuKeyLists) -> PrimFunc:
    @program(key_list_parameters(ON_CPU, spec))
    def key_lists(args: Any) -> None:
        with Kernel(list_count(args)) as task:
            KeyListWriter(args, spec, task, _OneThread()).write()

    return key_lists


class _OneThread:
    """A `Team` of one."""

    size = 1
    member = 0
    window = 2**15  # a million keys, whose bitmap and ranks stay in the L2

    def array(self, size: int) -> Buffer:
        return T.alloc_local((size,), "uint32")

    def sync(self) -> None:
        """One thread's accesses are in order already."""

    def set_bits(self, array: Buffer, index: Expr, bits: Expr) -> None:
        T.buffer_store(array, array[index] | bits, [index])

    def count_bits(self, word: Expr) -> Expr:
        return T.call_pure_extern("int32", "__builtin_popcount", word)

    def exclusive_sum(self, value: Expr) -> tuple[Expr, Expr]:
        return 0, value

    def has_valid_lengths(self, scoring: Scoring) -> Expr:
        """The plan has raised for any others."""
        return True
