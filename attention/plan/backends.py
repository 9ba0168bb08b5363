"""Gives a target its back end. Nothing else in attention asks what kind of machine it has."""

from collections.abc import Mapping

from attention.kernels.gpu.specs import CudaSpec
from attention.plan.cpu.backend import CpuBackend
from attention.plan.cpu.platform import CpuPlatform
from attention.plan.gpu.platform import GpuPlatform
from attention.plan.gpu.tiles import GpuBackend, KernelCase, choose_for_case
from attention.plan.protocols import Backend
from attention.plan.sm80.backend import MmaBackend
from attention.plan.sm90.backend import HopperBackend
from fused_softmax.runtime.targets import Cpu, Gpu, Target


def backend_for(target: Target) -> Backend:
    if isinstance(target, Cpu):
        return CpuBackend(CpuPlatform(target))
    return _gpu_backend_for(target)


def _gpu_backend_for(gpu: Gpu) -> GpuBackend:
    platform = GpuPlatform(gpu)
    portable = MmaBackend(platform)
    if gpu.has_wgmma:
        return HopperBackend(platform, fallback=portable)
    return portable


def candidates(gpu: Gpu, case: KernelCase) -> Mapping[str, CudaSpec]:
    """Returns the kernels that a GPU could run for a case, by the names that tuning tables store."""
    backend = _gpu_backend_for(gpu).serving(case.program, case.variant, case.dims)
    return backend.candidates(case.program)(gpu, case)


def chosen_kernel(gpu: Gpu, case: KernelCase) -> CudaSpec:
    """Returns the one of the `candidates` that a plan would launch."""
    return choose_for_case(gpu, case, candidates)
