"""Compiles a Triton kernel for a GPU that is not there, and launches it as Triton's own launcher would."""

import struct
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.tools.tensor_descriptor import TensorDescriptor

from fused_softmax.emulator.driver import encode_tensor_map
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.launching.cuda.host import Geometry, TensorMap

_SCALAR_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}


def launch(machine, capability, function, grid, *arguments, **options):
    """Like `function[grid](*arguments, **options)` on that GPU. Returns Triton's compiled kernel."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)):
        compiled = function.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
    metadata = compiled.metadata

    values, tensors = [], []
    descriptors = iter(metadata.tensordesc_meta or ())
    for argument, kind in zip(arguments, compiled.src.signature.values(), strict=False):
        if isinstance(argument, TensorDescriptor):
            tensors.append(argument.base)
            values.append(_tensor_map(argument, next(descriptors)))
            values += [struct.pack("q", size) for size in (*argument.shape, *argument.strides)]
        elif isinstance(argument, torch.Tensor):
            tensors.append(argument)
            values.append(struct.pack("Q", argument.data_ptr()))
        elif kind != "constexpr":
            values.append(struct.pack(_SCALAR_FORMATS[kind], argument))
    values += [b"", b""]  # null pointers to the global and the profiler's scratch memory

    block = (32 * metadata.num_warps, 1, 1)
    geometry = Geometry((*grid, 1, 1)[:3], block, metadata.shared, programmatic=metadata.launch_pdl)
    machine.launch(PtxKernel(compiled.asm["ptx"], metadata.name), geometry, values, tensors)
    return compiled


def _tensor_map(descriptor, layout):
    """Triton's compiler chooses the box and the swizzle. Its dimensions run from the outermost."""
    described = TensorMap(
        TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        "base",
        tuple(reversed(descriptor.shape)),
        tuple(stride * layout["elem_size"] for stride in reversed(descriptor.strides)),
        tuple(reversed(layout["block_size"])),
        (1,) * len(descriptor.shape),
        (0, layout["swizzle"], 0, 0),
    )
    return encode_tensor_map(described, descriptor.base.data_ptr())
