"""Compiles CUDA C++ against NVIDIA's own headers, and launches it on CPU tensors."""

import struct

import torch

from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.launching.cuda.host import Geometry


def include_flags():
    return [f"-I{nvrtc.headers(component)}" for component in ("cudart", "cccl")]


def compile_to_ptx(source, *flags):
    return nvrtc.compile_cuda(source, "compute_90", [*include_flags(), *flags]).ptx.decode()


def launch(machine, ptx, name, arguments, threads, blocks=1, cluster=1, mapped=()):
    """An argument is a tensor, or a parameter's bytes. `mapped` are the tensors that tensor maps describe."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    values = [each if isinstance(each, bytes) else struct.pack("Q", each.data_ptr()) for each in arguments]
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), 0, (cluster, 1, 1))
    machine.launch(PtxKernel(ptx, name), geometry, values, [*tensors, *mapped])
