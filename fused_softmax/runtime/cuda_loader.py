"""Runs a program on CUDA tensors through TileLang's runtime, on their device and its current stream."""

import tilelang

from fused_softmax.runtime.lowering import cuda_options, cuda_target, nvcc_identity, parameter_names
from fused_softmax.runtime.spec import Arguments, Spec


class CudaKernel:
    def __init__(self, spec: Spec, arch: str) -> None:
        nvcc_identity()  # for its error, which names the remedy
        func = spec.build()
        self.names = parameter_names(func)
        self.compiled = tilelang.compile(
            func, target=cuda_target(arch), execution_backend="tvm_ffi", pass_configs=cuda_options(func)
        )

    def __call__(self, arguments: Arguments) -> None:
        self.compiled(*[arguments[name] for name in self.names])
