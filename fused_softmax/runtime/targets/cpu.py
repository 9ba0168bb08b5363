"""The host's processor as a target: its SIMD level, its caches and its threads."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from fused_softmax.runtime.compiling.cpu_code import FLAGS
from fused_softmax.runtime.launching.cpu import CpuKernel
from fused_softmax.runtime.spec import Kernel, Spec

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
# Best first; the features are named as in /proc/cpuinfo.
SIMD_LEVELS = {
    "amx": (*_AVX512, "avx512_bf16", "amx_tile", "amx_bf16"),
    "avx512_bf16": (*_AVX512, "avx512_bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
_BFLOAT16_MATMULS = {"amx": "amx", "avx512_bf16": "dot"}  # by SIMD level

# Linux's numbers, which Python does not name.
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18
_SC_LEVEL1_DCACHE_SIZE = 188
_SC_LEVEL2_CACHE_SIZE = 191


class CacheBytes(NamedTuple):
    """The sizes of one core's caches."""

    level1: int  # for data
    level2: int


_SMALLEST_COMMON_CACHES = CacheBytes(32 * 1024, 256 * 1024)


@dataclass(frozen=True)
class Cpu:
    """A processor at one of the `SIMD_LEVELS`."""

    simd: str
    checks_values: ClassVar[bool] = True  # of index tensors

    def __str__(self) -> str:
        return f"the CPU ({self.simd})"

    @property
    def flags(self) -> list[str]:
        """The flags for g++. AMX needs none: amx.h has its instructions as assembly."""
        features = [feature for feature in SIMD_LEVELS[self.simd] if not feature.startswith("amx")]
        return [*FLAGS, *(f"-m{feature.replace('_', '')}" for feature in features)]

    def matmul_instructions(self, dtype: torch.dtype) -> str:
        """Returns the best instructions for a matmul of `dtype`, as blocks/cpu/panels.py names them."""
        if dtype == torch.bfloat16:
            return _BFLOAT16_MATMULS.get(self.simd, "fma")
        return "fma"

    def load(self, spec: Spec) -> Kernel:
        return CpuKernel(spec, self.flags)


@functools.cache
def native_cpu() -> Cpu:
    """Returns this processor at its best SIMD level, or at that of FUSED_SOFTMAX_SIMD."""
    levels = supported_simd_levels()
    level = os.environ.get("FUSED_SOFTMAX_SIMD") or levels[0]
    if level not in levels:
        raise ValueError(f"FUSED_SOFTMAX_SIMD is {level!r}; unset it, or pick one of {', '.join(levels)}")
    return Cpu(level)


def supported_simd_levels() -> list[str]:
    """Returns the SIMD levels that this processor can run, best first."""
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    features = set(first_core.split())
    if "amx_tile" in features and not _request_amx():
        features.remove("amx_tile")
    return [level for level, needs in SIMD_LEVELS.items() if features.issuperset(needs)]


@functools.cache
def cache_bytes() -> CacheBytes:
    """Returns this processor's cache sizes. Where the system does not say, the smallest in common use."""
    return CacheBytes(
        level1=max(os.sysconf(_SC_LEVEL1_DCACHE_SIZE), _SMALLEST_COMMON_CACHES.level1),
        level2=max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), _SMALLEST_COMMON_CACHES.level2),
    )


def threads_for(tasks: int) -> int:
    return min(tasks, torch.get_num_threads())


def _request_amx() -> bool:
    """Asks Linux for AMX's registers, which it lends only on request. Returns whether it agreed."""
    request = (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, request)) == 0
