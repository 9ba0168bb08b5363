"""Any row operation on the CPU. Each OpenMP task takes a tile of rows, or one part of each of them."""

import pkgutil
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from fused_softmax.rows.kernels.common.operands import Grid, Operands, parameters
from fused_softmax.rows.kernels.cpu.across import Across
from fused_softmax.rows.kernels.cpu.along import Along, Stacked
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.storage import stored_as
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, program


def row_kernel(spec: CpuRows) -> PrimFunc:
    operation = pkgutil.resolve_name(spec.task.operation.kernel)

    def run(args: Any, block: Expr) -> None:
        operands = Operands(spec, args, Grid(args.tile_rows), block)
        if spec.across:
            operation(Across(spec, operands))
        elif spec.stacks:
            operation(Stacked(spec, operands))
        else:
            with T.serial(operands.row_count) as row:
                operation(Along(spec, operands, row))

    @program(parameters(spec, declared_as=stored_as))
    def row_kernel(args: Any) -> None:
        with Kernel(Grid(args.tile_rows).block_count(args)) as block:
            run(args, block)

    return row_kernel
