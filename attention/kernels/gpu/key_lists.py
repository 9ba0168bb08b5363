"""Sparse attention's key lists on a GPU. A block makes one list, with its bitmap in shared memory."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import boundaries_fall
from attention.kernels.common.key_lists import KeyListWriter, key_list_parameters, list_count
from attention.kernels.common.scoring import Scoring
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaKeyLists
from attention.options import CU_SEQLENS_Q
from fused_softmax.blocks.collectives import exclusive_scan
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.states import States
from fused_softmax.runtime.language.inline_ptx import asm, shared_address
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Buffer, Expr, PrimFunc

_WORD_BYTES = 4


def key_lists(spec: CudaKeyLists) -> PrimFunc:
    # TileLang cannot see that the atomic operations use an array, and would give its memory to another.
    @gpu_program(key_list_parameters(ON_GPU, spec), {"tl.disable_shared_memory_reuse": True})
    def key_lists(args: Any) -> None:
        with T.Kernel(list_count(args), threads=_ThreadBlock.size) as block:
            KeyListWriter(args, spec, block, _ThreadBlock()).write()

    return key_lists


class _ThreadBlock:
    """A block as a `Team`."""

    size = 256
    window = 2**12  # 128k keys in 32 KB, so that an SM has room for several blocks

    def __init__(self) -> None:
        self.member = T.get_thread_binding()

    def array(self, size: int) -> Buffer:
        return T.alloc_shared((size,), "uint32")

    def sync(self) -> None:
        T.evaluate(T.sync_threads())

    def set_bits(self, array: Buffer, index: Expr, bits: Expr) -> None:
        asm("red.shared.or.b32 [$0], $1;", shared_address(array) + _WORD_BYTES * index, bits)

    def count_bits(self, word: Expr) -> Expr:
        return asm("popc.b32 $r, $0;", word, result="int32", pure=True)

    def exclusive_sum(self, value: Expr) -> tuple[Expr, Expr]:
        sums = States.filled((value,), 1)
        totals = exclusive_scan(sums, lambda a, b: (a[0] + b[0],), (T.int32(0),), self.size)
        return sums[0][0], totals[0][0]

    def has_valid_lengths(self, scoring: Scoring) -> Expr:
        """Where boundaries fall, the search for a token's sequence may have found the wrong one."""
        conditions = [scoring.queries.is_valid, scoring.keys.is_valid]
        if scoring.variant.has(CU_SEQLENS_Q):
            conditions.append(T.Not(boundaries_fall(scoring.args.cu_seqlens_q)))
        return all_of(*conditions)
