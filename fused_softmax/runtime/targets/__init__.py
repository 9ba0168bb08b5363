"""The machines that kernels are planned and compiled for, and which one serves a tensor.

- `cpu.py` has the host's processor: its SIMD level and its caches.
- `gpu.py` has GPUs, real or only named, and `limits.py` their sizes by compute capability.
- `selection.py` picks the target for a device.
"""

from fused_softmax.runtime.targets.cpu import (
    SIMD_LEVELS,
    Cpu,
    cache_bytes,
    native_cpu,
    supported_simd_levels,
    threads_for,
)
from fused_softmax.runtime.targets.gpu import Gpu, device_arch
from fused_softmax.runtime.targets.limits import LIMITS, VECTOR_BYTES
from fused_softmax.runtime.targets.selection import Target, cpu_stand_in, has_kernels, target_of

__all__ = [
    "LIMITS",
    "SIMD_LEVELS",
    "VECTOR_BYTES",
    "Cpu",
    "Gpu",
    "Target",
    "cache_bytes",
    "cpu_stand_in",
    "device_arch",
    "has_kernels",
    "native_cpu",
    "supported_simd_levels",
    "target_of",
    "threads_for",
]
