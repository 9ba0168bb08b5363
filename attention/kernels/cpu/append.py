"""The KV cache's append on the CPU: a task per token."""

from typing import Any

from tilelang.cpu.language import Kernel

from attention.kernels.common.appending import Appender, StridedLoop
from attention.kernels.common.signature import append_parameters
from attention.kernels.cpu.signature import ON_CPU
from attention.kernels.cpu.specs import CpuAppend
from fused_softmax.runtime.language.tracing import PrimFunc, program


def append(spec: CpuAppend) -> PrimFunc:
    @program(append_parameters(ON_CPU, spec))
    def append(args: Any) -> None:
        with Kernel(args.tokens) as task:
            Appender(args, spec, heads=StridedLoop(), elements=StridedLoop()).run(task)

    return append
