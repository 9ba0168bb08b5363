"""Any row operation on a GPU."""

from typing import Any

import tilelang.language as T

from fused_softmax.rows.kernels.common.operands import Operands, block_count, parameters
from fused_softmax.rows.kernels.common.operations import OPERATIONS
from fused_softmax.rows.kernels.cuda.row_fragment import RowFragment
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.language.tracing import PrimFunc, program


def row_kernel(spec: CudaRows) -> PrimFunc:
    options = {
        "tl.disable_safe_memory_legalize": True,  # the fragment checks its own bounds
        "tl.disable_shared_memory_reuse": spec.cluster > 1,  # a peer may write before its turn here
        "tl.disable_buffer_init_check": spec.cluster > 1,  # it does not see what peers write
    }

    @program(parameters(spec), options)
    def row_kernel(args: Any) -> None:
        blocks = T.cast(block_count(spec, args), "int32")
        with T.Kernel(blocks, threads=spec.tile.threads, cluster_dims=spec.cluster) as block:
            if spec.resident > 1:
                T.annotate_min_blocks_per_sm(spec.resident)
            OPERATIONS[spec.task.op](RowFragment(spec, Operands(spec, args, block)))

    return row_kernel
