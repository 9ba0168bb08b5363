"""The machines that kernels are planned and compiled for, and which one serves a tensor."""

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.launching.cpu import FLAGS, CpuKernel
from fused_softmax.runtime.launching.cuda import loader
from fused_softmax.runtime.spec import Kernel, Spec
from fused_softmax.runtime.tuning.tables import Winners, winners_for

Choice = TypeVar("Choice")
AnyGpu = TypeVar("AnyGpu", bound="Gpu")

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
_REQUEST_AMX = (158, 0x1023, 18)  # the system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
_CACHE_SIZES = (188, 191)  # sysconf's _SC_LEVEL1_DCACHE_SIZE and _SC_LEVEL2_CACHE_SIZE

VECTOR_BYTES = 16  # a GPU thread's widest load

_OLDEST_CAPABILITY = 80  # Ampere has the `mma.sync` shapes and the `cp.async` that every kernel may use


class Limits(NamedTuple):
    shared_kib: int  # the most that a block can ask for
    cluster: int  # the most blocks in one, on the whole chip
    processors: int  # SMs, in a usual device


# For a GPU that is only named, by compute capability. A real one is asked for its memory and its SMs.
LIMITS = {
    80: Limits(163, 1, 108),
    86: Limits(99, 1, 84),
    87: Limits(163, 1, 16),
    89: Limits(99, 1, 128),
    90: Limits(227, 16, 132),
    100: Limits(227, 16, 148),
    103: Limits(227, 16, 148),
    110: Limits(227, 8, 20),
    120: Limits(99, 8, 170),
    121: Limits(99, 8, 48),
}


@dataclass(frozen=True)
class Cpu:
    simd: str
    checks_values: ClassVar[bool] = True  # of index tensors

    def __str__(self) -> str:
        return f"the CPU ({self.simd})"

    @property
    def flags(self) -> list[str]:
        """AMX needs none: amx.h has its instructions as assembly."""
        features = (feature for feature in SIMD_LEVELS[self.simd] if not feature.startswith("amx"))
        return [*FLAGS, *(f"-m{feature.replace('_', '')}" for feature in features)]

    def matmul_instructions(self, dtype: torch.dtype) -> str:
        """As blocks/cpu/panels.py names them."""
        paired = {"amx": "amx", "avx512_bf16": "dot"} if dtype == torch.bfloat16 else {}
        return paired.get(self.simd, "fma")

    def load(self, spec: Spec) -> Kernel:
        return CpuKernel(spec, self.flags)


@dataclass(frozen=True)
class Gpu:
    arch: str
    shared_bytes: int
    cluster: int  # the most blocks in one; at a launch, the driver may say that fewer fit
    name: str = ""
    winners: Winners = frozenset()  # of its tuning table
    processors: int = 1  # SMs
    portable: bool = False  # it runs the kernels that any GPU can, and not those of its own architecture
    checks_values: ClassVar[bool] = False  # that would cost a sync, so kernels clamp indices instead

    @classmethod
    def named(cls: type[AnyGpu], arch: str) -> AnyGpu:
        """A usual GPU of an architecture such as "sm_86" or "sm_100a": any that NVRTC knows, from sm_80."""
        limits = _limits_of(_capability_of(arch))
        return cls(
            "sm_90a" if arch == "sm_90" else arch,  # as a real one is compiled for
            limits.shared_kib * 1024,
            limits.cluster,
            processors=limits.processors,
            portable=_asks_for_portable(),
        )

    def __str__(self) -> str:
        return self.arch

    @property
    def capability(self) -> int:
        """The compute capability as a number: 90 for sm_90a."""
        return _capability_of(self.arch)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a" and not self.portable

    def choose(self, case: str, candidates: Mapping[str, Choice]) -> Choice:
        """The case's winner, or else the first."""
        return candidates[max(candidates, key=lambda name: (case, name) in self.winners)]

    def preferring(self, case: str, candidate: str) -> "Gpu":
        return replace(self, winners=frozenset({(case, candidate)}))

    def load(self, spec: Spec) -> Kernel:
        return loader.load(spec, self.arch)


Target = Cpu | Gpu

# Set while something other than the native CPU path, such as the emulator, serves CPU tensors.
cpu_stand_in: ContextVar[Target | None] = ContextVar("cpu_stand_in", default=None)


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return cpu_stand_in.get() or native_cpu()
    if device.type == "cuda" and torch.version.hip is None:
        return _cuda_gpu(torch.cuda.current_device() if device.index is None else device.index)
    raise ValueError(f"device {device} is not supported: move the tensors to the CPU or to an NVIDIA GPU")


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether `target_of` has a target for a tensor's device."""
    if device.type == "cuda" and torch.version.hip is None:
        properties = torch.cuda.get_device_properties(device.index)
        return 10 * properties.major + properties.minor >= _OLDEST_CAPABILITY
    return device.type == "cpu"


def device_arch(arch: str) -> str:
    """What a real device of this kind compiles for. Only on Hopper do kernels use an "a" instruction."""
    return "sm_90a" if arch in ("sm_90", "sm_90a") else arch.removesuffix("a")


def threads_for(tasks: int) -> int:
    return min(tasks, torch.get_num_threads())


def supported_simd_levels() -> list[str]:
    features = set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    if "amx_tile" in features and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX)):
        features.remove("amx_tile")  # Linux lends its registers only to a process that asks, and may refuse
    return [level for level, needs in SIMD_LEVELS.items() if features.issuperset(needs)]


@functools.cache
def cache_bytes() -> tuple[int, int]:
    """Of a core's L1 data cache and its L2. Where the system does not say, the smallest in common use."""
    level1, level2 = map(os.sysconf, _CACHE_SIZES)
    return max(level1, 2**15), max(level2, 2**18)


@functools.cache
def native_cpu() -> Cpu:
    levels = supported_simd_levels()
    level = os.environ.get("FUSED_SOFTMAX_SIMD") or levels[0]
    if level not in levels:
        raise ValueError(f"FUSED_SOFTMAX_SIMD is {level!r}; unset it, or pick one of {', '.join(levels)}")
    return Cpu(level)


@functools.cache
def _cuda_gpu(index: int) -> Gpu:
    device: Any = torch.cuda.get_device_properties(index)
    capability = 10 * device.major + device.minor
    arch = device_arch(f"sm_{capability}")
    if capability < _OLDEST_CAPABILITY:
        raise RuntimeError(f"{device.name} is {arch}: use an sm_80 (Ampere) or later GPU, or CPU tensors")
    return Gpu(
        arch,
        device.shared_memory_per_block_optin,
        _limits_of(capability).cluster,
        device.name,
        winners_for(device.name),
        device.multi_processor_count,
        _asks_for_portable(),
    )


def _capability_of(arch: str) -> int:
    """86 for "sm_86". Raises unless our kernels can be compiled for it."""
    match = re.fullmatch(r"sm_([1-9]\d+)(a?)", str(arch))
    if match is None:
        raise ValueError(f"arch must name a GPU architecture, such as 'sm_80' or 'sm_90a', not {arch!r}")
    capability = int(match[1])
    if capability < _OLDEST_CAPABILITY:
        raise ValueError(f"arch {arch} is too old: use sm_80 (Ampere) or later")
    if match[2] and capability < 90:
        raise ValueError(f"arch {arch} does not exist: use sm_{capability}")
    if capability not in LIMITS and capability not in nvrtc.capabilities():
        known = ", ".join(f"sm_{each}" for each in nvrtc.capabilities() if each >= _OLDEST_CAPABILITY)
        raise ValueError(f"arch {arch} is unknown to this NVRTC: use one of {known}, or a later NVRTC")
    return capability


def _limits_of(capability: int) -> Limits:
    """A GPU that is not listed gets the least shared memory of any, and the cluster size that all have."""
    cluster = loader.PORTABLE_CLUSTER if capability >= 90 else 1
    return LIMITS.get(capability, Limits(99, cluster, 128))


def _asks_for_portable() -> bool:
    setting = os.environ.get("FUSED_SOFTMAX_PORTABLE") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"FUSED_SOFTMAX_PORTABLE is {setting!r}; unset it, or make it 0 or 1")
    return setting == "1"
