"""The host's processor as a target: its SIMD level, its caches and its threads."""

import ctypes
import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from fused_softmax.runtime.compiling.cpu_code import FLAGS
from fused_softmax.runtime.launching.cpu import CpuKernel
from fused_softmax.runtime.spec import Kernel, Spec


class SimdLevel(NamedTuple):
    """An instruction set that the kernels can be compiled for."""

    features: tuple[str, ...]  # that the processor must have, named as in /proc/cpuinfo
    flags: tuple[str, ...]  # for g++
    bfloat16_matmul: str = "fma"  # its instructions, as blocks/cpu/panels.py names them
    lanes: int = 4


def _x86_level(*features: str, bfloat16_matmul: str = "fma") -> SimdLevel:
    """AMX needs no flag: amx.h has its instructions as assembly."""
    flags = [f"-m{feature.replace('_', '')}" for feature in features if not feature.startswith("amx")]
    return SimdLevel(features, tuple(flags), bfloat16_matmul, lanes=16 if "avx512f" in features else 8)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_NEON_FLAGS = (
    "-DWITH_NEON",  # g++ always has NEON on Arm, so its own macro would not tell this level from "portable"
    "-fno-schedule-insns",  # or it lifts a matmul's loads before it allocates registers, and spills the sums
)
# Best first.
SIMD_LEVELS = {
    "amx": _x86_level(*_AVX512, "avx512_bf16", "amx_tile", "amx_bf16", bfloat16_matmul="amx"),
    "avx512_bf16": _x86_level(*_AVX512, "avx512_bf16", bfloat16_matmul="dot"),
    "avx512": _x86_level(*_AVX512),
    "avx2": _x86_level(*_AVX2),
    "neon_bf16": SimdLevel(("asimd", "bf16"), (*_NEON_FLAGS, "-march=armv8.2-a+bf16"), "mmla"),
    "neon": SimdLevel(("asimd",), _NEON_FLAGS),
    "portable": SimdLevel((), ()),
}

_CPUINFO = Path("/proc/cpuinfo")
_APPLE = "CPU implementer\t: 0x61"  # its line there

# Linux's numbers, which Python does not name.
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18
_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14
_SC_LEVEL1_DCACHE_SIZE = 188
_SC_LEVEL2_CACHE_SIZE = 191


class CacheBytes(NamedTuple):
    """The sizes of one core's caches."""

    level1: int  # for data
    level2: int


_SMALLEST_COMMON_CACHES = CacheBytes(32 * 1024, 256 * 1024)
# On Arm, a program cannot ask the processor, and a virtual machine often does not tell Linux.
# Neoverse's usual configurations and Apple's cores have at least these.
_ARM_CACHES = CacheBytes(64 * 1024, 1024 * 1024)


@dataclass(frozen=True)
class Cpu:
    """A processor at one of the `SIMD_LEVELS`."""

    simd: str
    checks_values: ClassVar[bool] = True  # of index tensors

    def __str__(self) -> str:
        return f"the CPU ({self.simd})"

    @property
    def flags(self) -> list[str]:
        """The flags for g++."""
        return [*FLAGS, *SIMD_LEVELS[self.simd].flags]

    @property
    def lanes(self) -> int:
        """The floats in a vector: kLanes in blocks/cpu/include/."""
        return SIMD_LEVELS[self.simd].lanes

    def matmul_instructions(self, dtype: torch.dtype) -> str:
        """Returns the best instructions for a matmul of `dtype`, as blocks/cpu/panels.py names them."""
        if dtype == torch.bfloat16:
            return SIMD_LEVELS[self.simd].bfloat16_matmul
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
    """Returns the SIMD levels that suit this processor, best first."""
    features = _arm_features() if _is_arm() else _x86_features()
    return [name for name, level in SIMD_LEVELS.items() if features.issuperset(level.features)]


@functools.cache
def cache_bytes() -> CacheBytes:
    """Returns this processor's cache sizes. Where the system does not say, the smallest in common use."""
    if _is_arm():
        return _ARM_CACHES
    return CacheBytes(
        level1=max(os.sysconf(_SC_LEVEL1_DCACHE_SIZE), _SMALLEST_COMMON_CACHES.level1),
        level2=max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), _SMALLEST_COMMON_CACHES.level2),
    )


def threads_for(tasks: int) -> int:
    return min(tasks, torch.get_num_threads())


def _is_arm() -> bool:
    return platform.machine() == "aarch64"


def _first_core() -> str:
    return _CPUINFO.read_text().partition("\n\n")[0]


def _x86_features() -> set[str]:
    features = set(_first_core().split())
    if "amx_tile" in features and not _request_amx():
        features.remove("amx_tile")
    return features


def _arm_features() -> set[str]:
    """Leaves out bfloat16 on Apple's cores, which multiply it at half the rate of float32."""
    if _arm_capabilities() & _HWCAP2_BF16 and _APPLE not in _first_core():
        return {"asimd", "bf16"}
    return {"asimd"}


def _arm_capabilities() -> int:
    """Returns the bits that Linux gave this process. Under qemu, /proc/cpuinfo may be the host's."""
    return ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2))


def _request_amx() -> bool:
    """Asks Linux for AMX's registers, which it lends only on request. Returns whether it agreed."""
    request = (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, request)) == 0
