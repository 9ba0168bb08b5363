"""The KV cache's append on a GPU: a block per token, and a warp per head."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.appending import Appender, StridedLoop
from attention.kernels.common.signature import append_parameters
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaAppend
from fused_softmax.blocks.lanes import WARP
from fused_softmax.runtime.language.tracing import PrimFunc, program

WARPS = 16


def append(spec: CudaAppend) -> PrimFunc:
    @program(append_parameters(ON_GPU, spec), {"tl.disable_safe_memory_legalize": True})
    def append(args: Any) -> None:
        with T.Kernel(args.tokens, threads=WARPS * WARP) as block:
            thread = T.get_thread_binding()
            Appender(
                args,
                spec,
                heads=StridedLoop(thread // WARP, WARPS),
                elements=StridedLoop(thread % WARP, WARP),
            ).run(block)

    return append
