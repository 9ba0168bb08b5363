"""Any row operation on a GPU. Each block takes a tile of rows, or one part of each of them."""

import pkgutil
from typing import Any

import tilelang.language as T

from fused_softmax.rows.kernels.common.operands import Grid, Operands, parameters
from fused_softmax.rows.kernels.cuda.row_fragment import RowFragment
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.language.tracing import PrimFunc, program


def row_kernel(spec: CudaRows) -> PrimFunc:
    operation = pkgutil.resolve_name(spec.task.operation.kernel)
    grid = Grid(spec.tile.rows, spec.cluster, spec.flat)
    options: dict[str, Any] = {
        "tl.disable_safe_memory_legalize": True,  # the fragment checks its own bounds
        # Merges place their own barriers, and in such a loop TileLang takes half a minute to see that.
        "tl.disable_thread_storage_sync": spec.task.operation.iterates,
        "tl.disable_shared_memory_reuse": spec.cluster > 1,  # a peer may write before its turn here
        "tl.disable_buffer_init_check": spec.cluster > 1,  # it does not see what peers write
    }
    if spec.task.operation.heeds_denormals:
        options["tl.device_compile_flags"] = ["-ftz=false"]

    @program(parameters(spec), options)
    def row_kernel(args: Any) -> None:
        blocks = T.cast(grid.block_count(args), "int32")
        with T.Kernel(blocks, threads=spec.tile.threads, cluster_dims=spec.cluster) as block:
            if spec.resident > 1:
                T.annotate_min_blocks_per_sm(spec.resident)
            operation(RowFragment(spec, Operands(spec, args, grid, block)))

    return row_kernel
