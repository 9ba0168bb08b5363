"""Split-KV decode by mma.sync.

A block runs the forward's main loop on one tile of packed GQA rows, and one split of the keys.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.decode_tiles import decode_task, decode_tasks, locate
from attention.kernels.gpu.signature import signature
from attention.kernels.gpu.stores import store_rows
from attention.kernels.sm80.forward import attend
from attention.kernels.sm80.operands import OWN_MEMORY
from attention.kernels.sm80.specs import MmaDecode
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import PrimFunc


def decode(spec: MmaDecode) -> PrimFunc:
    @gpu_program(signature(spec).decode(), OWN_MEMORY)
    def decode(args: Any) -> None:
        with T.Kernel(args.tasks, threads=spec.threads) as block:
            if block < decode_tasks(args):
                task = decode_task(args, spec, *locate(args, block))
                out, state, totals = attend(spec, task.tile)
                task.store(out, state, totals, partial(store_rows, out))

    return decode
