"""An NVIDIA GPU as a target: a real device, or a usual one of a named architecture."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch

from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.launching.cuda import loader
from fused_softmax.runtime.spec import Kernel, Spec
from fused_softmax.runtime.targets.limits import LIMITS, Limits
from fused_softmax.runtime.tuning.tables import Winners, winners_for

Choice = TypeVar("Choice")
AnyGpu = TypeVar("AnyGpu", bound="Gpu")

# Compute capabilities.
_AMPERE = 80  # the first with the `mma.sync` shapes and the `cp.async` that every kernel may use
_HOPPER = 90  # the first with clusters, and with instructions of its own architecture ("sm_90a")
_UNLISTED_PROCESSORS = 128


class GpuTooOld(RuntimeError):
    """A device is older than Ampere."""


@dataclass(frozen=True)
class Gpu:
    """What planners may know of a GPU."""

    arch: str
    shared_bytes: int  # the max per block
    cluster: int  # the max blocks per cluster; at a launch, the driver may say that fewer fit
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
            arch="sm_90a" if arch == "sm_90" else arch,  # as a real one is compiled for
            shared_bytes=limits.shared_kib * 1024,
            cluster=limits.cluster,
            processors=limits.processors,
            portable=_asks_for_portable(),
        )

    @staticmethod
    def of_device(index: int) -> "Gpu":
        """The CUDA device `index`, with its tuning table."""
        device: Any = torch.cuda.get_device_properties(index)
        capability = 10 * device.major + device.minor
        arch = device_arch(f"sm_{capability}")
        if capability < _AMPERE:
            raise GpuTooOld(f"{device.name} is {arch}: use an sm_80 (Ampere) or later GPU, or CPU tensors")
        return Gpu(
            arch=arch,
            shared_bytes=device.shared_memory_per_block_optin,
            cluster=_limits_of(capability).cluster,
            name=device.name,
            winners=winners_for(device.name),
            processors=device.multi_processor_count,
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
        """Returns the candidate that won the case in the tuning table, or else the first."""
        for name, candidate in candidates.items():
            if (case, name) in self.winners:
                return candidate
        return next(iter(candidates.values()))

    def preferring(self, case: str, candidate: str) -> "Gpu":
        """Returns this GPU with a tuning table of one entry."""
        return replace(self, winners=frozenset({(case, candidate)}))

    def load(self, spec: Spec) -> Kernel:
        return loader.load(spec, self.arch)


def device_arch(arch: str) -> str:
    """Returns what a real device of this kind compiles for. Only Hopper's kernels use "a" instructions."""
    return "sm_90a" if arch in ("sm_90", "sm_90a") else arch.removesuffix("a")


def _capability_of(arch: str) -> int:
    """Returns 86 for "sm_86". Raises ValueError unless our kernels can be compiled for it."""
    match = re.fullmatch(r"sm_(?P<capability>[1-9]\d+)(?P<specific>a?)", str(arch))
    if match is None:
        raise ValueError(f"arch must name a GPU architecture, such as 'sm_80' or 'sm_90a', not {arch!r}")
    capability = int(match["capability"])
    if capability < _AMPERE:
        raise ValueError(f"arch {arch} is too old: use sm_80 (Ampere) or later")
    if match["specific"] and capability < _HOPPER:
        raise ValueError(f"arch {arch} does not exist: use sm_{capability}")
    if capability not in LIMITS and capability not in nvrtc.capabilities():
        known = ", ".join(f"sm_{each}" for each in nvrtc.capabilities() if each >= _AMPERE)
        raise ValueError(f"arch {arch} is unknown to this NVRTC: use one of {known}, or a later NVRTC")
    return capability


def _limits_of(capability: int) -> Limits:
    """A GPU that is not listed gets the least shared memory of any, and the cluster size that all have."""
    if capability in LIMITS:
        return LIMITS[capability]
    return Limits(
        shared_kib=min(limits.shared_kib for limits in LIMITS.values()),
        cluster=loader.PORTABLE_CLUSTER if capability >= _HOPPER else 1,
        processors=_UNLISTED_PROCESSORS,
    )


def _asks_for_portable() -> bool:
    setting = os.environ.get("FUSED_SOFTMAX_PORTABLE") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"FUSED_SOFTMAX_PORTABLE is {setting!r}; unset it, or make it 0 or 1")
    return setting == "1"
