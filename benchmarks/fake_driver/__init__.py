"""A stand-in for the CUDA driver, on which TileLang's compiled host code runs without a GPU."""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

import torch

from fused_softmax.runtime.cxx import build_library


def install(**callbacks: Any) -> None:
    """Call it before TileLang is imported. The callbacks are `on_launch` and `on_tensor_map`."""
    library = build_library('#include "driver.h"', Path(__file__).parent, [])
    ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)
    for name, callback in callbacks.items():
        c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value


def labelled_as_cuda(value: Any) -> Any:
    """A CPU tensor as an argument that the host code takes for a CUDA tensor."""
    import tvm_ffi

    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value)
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    c_int.from_address(address + 8).value = 2  # DLTensor.device.device_type
    return tvm_ffi.from_dlpack(capsule)
