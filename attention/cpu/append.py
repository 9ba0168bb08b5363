"""The KV cache's append on the CPU: a task for each token."""

from typing import Any

from tilelang.cpu.language import Kernel

from attention.operands.appending import Appender, Share
from attention.operands.signature import append_parameters
from attention.specs import CpuAppend
from fused_softmax.runtime.tracing import PrimFunc, program


def append(spec: CpuAppend) -> PrimFunc:
    @program(append_parameters(spec.variant, on_cpu=True))
    def append(args: Any) -> None:
        with Kernel(args.new_k.shape[0] * args.tokens) as task:
            Appender(args, spec, heads=Share(), elements=Share()).run(task)

    return append
