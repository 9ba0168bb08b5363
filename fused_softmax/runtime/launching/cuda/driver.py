"""The CUDA driver, through NVIDIA's `cuda-bindings`: its errors, contexts and launch configurations."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from fused_softmax.runtime.launching.cuda.host import Geometry


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Calls a function of the driver and checks its status. Returns its result, if it has one."""
    status, *results = function(*arguments)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


def failure(subject: str, status: Any) -> RuntimeError:
    """Returns the error for a status of the driver, with the driver's own explanation."""
    is_unknown, text = cuda.cuGetErrorString(status)
    reason = "the driver does not know this error" if is_unknown else text.decode()
    return RuntimeError(f"{subject} failed with {status.name}: {reason}")


@functools.cache
def version() -> int:
    """Returns the latest CUDA that the driver supports: 12030 is 12.3."""
    return call(cuda.cuDriverGetVersion)


def is_current(device: int) -> bool:
    """Whether this thread's current context, which may be a green one, is on the device."""
    status, current = cuda.cuCtxGetDevice()
    if not status:
        return int(current) == device
    if status == cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # a new thread has none
        return False
    raise failure("cuCtxGetDevice", status)


@contextmanager
def in_primary_context(device: int) -> Iterator[None]:
    """Makes the device's primary context current for a while, as PyTorch's own operations do."""
    call(cuda.cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        call(cuda.cuCtxPopCurrent)


def is_capturing(stream: int) -> bool:
    """Whether work on the stream is being captured in a CUDA graph."""
    return call(cuda.cuStreamIsCapturing, stream) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def launch_config(geometry: Geometry) -> Any:
    """Returns the `CUlaunchConfig` of a launch on the default stream."""
    if not all(0 <= extent < 2**32 for extent in geometry.grid):
        raise ValueError(f"a grid of {geometry.grid} blocks cannot be launched: split the call")
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.dynamic_shared_bytes
    attributes = list(_launch_attributes(geometry))
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _launch_attributes(geometry: Geometry) -> Iterator[Any]:
    names = cuda.CUlaunchAttributeID
    if geometry.cluster > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dims = attribute.value.clusterDim
        dims.x, dims.y, dims.z = geometry.cluster_dims
        yield attribute
    if geometry.programmatic:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        yield attribute
    if geometry.cooperative:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        yield attribute


@functools.cache
def _primary_context(device: int) -> Any:
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, device))
