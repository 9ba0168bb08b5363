"""Any row operation on the CPU."""

from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from fused_softmax.rows.kernels.common.operands import Operands, block_count, parameters
from fused_softmax.rows.kernels.common.operations import OPERATIONS
from fused_softmax.rows.kernels.cpu.across import Across
from fused_softmax.rows.kernels.cpu.along import Along
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, program


def row_kernel(spec: CpuRows) -> PrimFunc:
    def run(args: Any, block: Expr) -> None:
        operands, operation = Operands(spec, args, block), OPERATIONS[spec.task.op]
        if spec.across:
            operation(Across(spec, operands))
        else:
            with T.serial(operands.row_count) as row:
                operation(Along(spec, operands, row))

    @program(parameters(spec))
    def row_kernel(args: Any) -> None:
        with Kernel(block_count(spec, args)) as block:
            run(args, block)

    return row_kernel
