"""Split-KV decode by mma.sync: the forward's main loop, on packed GQA heads and one split of the keys."""

from functools import partial
from typing import Any

import tilelang.language as T

from attention.kernels.common.decode_tiles import decode_task, decode_tasks, locate
from attention.kernels.common.sequences import RowSet
from attention.kernels.common.signature import decode_parameters
from attention.kernels.sm80.forward import OWN_MEMORY, attend
from attention.kernels.sm80.streams import key_stream
from attention.kernels.specs import CudaDecode
from fused_softmax.blocks import Fragment, Tile
from fused_softmax.runtime.kernel import gpu_program
from fused_softmax.runtime.tracing import Buffer, PrimFunc


def decode(spec: CudaDecode) -> PrimFunc:
    @gpu_program(decode_parameters(spec), OWN_MEMORY)
    def decode(args: Any) -> None:
        with T.Kernel(args.tasks, threads=spec.threads) as block:
            if block < decode_tasks(args):
                task = decode_task(args, spec, *locate(args, block))
                out, state = attend(spec, task.tile, key_stream(spec, task.tile))
                task.store(out, state, task.tile.finish(state, out), partial(write_rows, out))

    return decode


def write_rows(out: Fragment, tensor: Buffer, rows: RowSet) -> None:
    out.store(Tile.gathered(tensor, rows.index, rows.count, vector=2))
