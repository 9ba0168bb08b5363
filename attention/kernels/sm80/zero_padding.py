"""Zeroes the packed tokens before the first sequence and after the last, which are in no kernel's tile."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.sequences import clamp_index
from attention.kernels.common.signature import Declarer, integers
from attention.kernels.specs import CudaZeroPadding
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import PrimFunc

THREADS = 256


def zero_padding(spec: CudaZeroPadding) -> PrimFunc:
    declare = Declarer(on_cpu=False)
    parameters = (
        declare.rows("words", 2, "int64") | declare.strided("boundaries", 1, "int32") | integers("blocks")
    )

    @gpu_program(parameters)
    def zero_padding(args: Any) -> None:
        tokens, width = T.meta_var(args.words.shape)
        with T.Kernel(args.blocks, threads=THREADS) as block:
            start = clamp_index(args.boundaries[0], tokens)
            stop = clamp_index(args.boundaries[args.boundaries.shape[0] - 1], tokens)
            for first, count in [(0, start), (stop, tokens - stop)]:
                for step in T.serial(tiles_in(T.max(count - block, 0), args.blocks)):
                    for chunk in T.serial(tiles_in(width, THREADS)):
                        word = chunk * THREADS + T.get_thread_binding()
                        if word < width:
                            args.words[first + step * args.blocks + block, word] = 0

    return zero_padding
