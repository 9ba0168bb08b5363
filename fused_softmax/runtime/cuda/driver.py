"""The few calls of the CUDA driver that a launch needs. Names and numbers are those of cuda.h."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from fused_softmax.runtime.cuda.host import Geometry, TensorMap

_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_PORTABLE_CLUSTER = 8
TENSOR_MAP_BYTES = 128


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("pad", c_uint), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((name, c_uint * 3) for name in ("grid", "block")),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )

    @classmethod
    def of(cls, geometry: Geometry) -> "LaunchConfig":
        if not all(0 <= extent < 2**32 for extent in geometry.grid):
            raise ValueError(f"a grid of {geometry.grid} blocks cannot be launched: split the call")
        wanted = [LaunchAttribute(_CLUSTER_DIMENSION, 0, (geometry.cluster, 1, 1))] * (geometry.cluster > 1)
        wanted += [LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))] * geometry.programmatic
        attributes = (LaunchAttribute * len(wanted))(*wanted)
        return cls(
            geometry.grid, geometry.block, geometry.dynamic_shared_bytes, None, attributes, len(wanted)
        )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def failure(subject: str, status: int) -> RuntimeError:
    library().cuGetErrorString(status, byref(text := c_char_p()))
    return RuntimeError(f"{subject} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def primary_context(device: int) -> c_void_p:
    """The context that PyTorch uses."""
    call("cuDeviceGet", byref(handle := c_int()), device)
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), handle)
    return context


def inside(context: c_void_p, work: Callable[..., Any], *arguments: Any) -> Any:
    """A new thread has no current context, and the caller's may be another device's."""
    call("cuCtxPushCurrent_v2", context)
    try:
        return work(*arguments)
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


def load_function(cubin: bytes, name: str, shared_bytes: int, cluster: int) -> c_void_p:
    """Into the current context, for good."""
    call("cuModuleLoadData", byref(module := c_void_p()), cubin)
    call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    if cluster > _PORTABLE_CLUSTER:
        call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return function


def tensor_map_encoder(described: TensorMap, place: int) -> Callable[[int], None]:
    """Writes the map at the address `place`, for a tensor at the address that it is given."""
    dtype, tensor, extents, strides, box, steps, modes = described
    rank, encode, destination = len(extents), library().cuTensorMapEncodeTiled, c_void_p(place)
    wide, narrow = c_uint64 * rank, c_uint * rank
    rest = wide(*extents), wide(*strides[1:]), narrow(*box), narrow(*steps), *modes

    def write(address: int) -> None:
        if status := encode(destination, dtype, rank, c_void_p(address), *rest):
            raise failure(
                f"the tensor map of {tensor}, with extents {extents} and strides {strides},", status
            )

    return write
