"""The choice among a GPU back end's tiles, by default or by a tuning table."""

import functools
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar, cast

from attention.kernels.gpu.specs import CudaSpec
from attention.kernels.variant import Variant
from attention.plan.gpu.platform import GpuPlatform
from attention.plan.protocols import Backend, Program
from attention.plan.workload import Dims, Workload
from attention.problem import is_banded
from fused_softmax.runtime.targets import Gpu

AnySpec = TypeVar("AnySpec", bound=CudaSpec)

Tile = tuple[int, int, int]  # queries, keys and threads
TileTable = dict[int, list[Tile]]  # by the widest head of a class. The default is the first that fits


class Storage(Enum):
    """How the calls that the tuner times store their sequences. The value is the name in tuning tables."""

    DENSE = "dense"
    PACKED = "packed"
    CACHED = "cached"

    def variant(self, dtype: str) -> Variant:
        """Returns the variant that the tuner times. No other takes its winner."""
        if self is Storage.PACKED:
            return Variant(dtype, (("cu_seqlens_q", "int32"), ("cu_seqlens_k", "int32")))
        if self is Storage.CACHED:
            return Variant(dtype, (("cache_seqlens", "int32"),))
        return Variant(dtype)


class KernelCase(NamedTuple):
    """All that the choice of a kernel depends on. It has no length, so that a new one compiles nothing."""

    program: Program
    variant: Variant
    dims: Dims  # padded
    is_banded: bool = False

    @property
    def name(self) -> str:
        """The case's entry in a tuning table, or "" if it can have none. Stored tables hold these names."""
        dim, value_dim = self.dims
        dtype = self.variant.dtype
        for storage in Storage:
            if dim == value_dim and self.variant == storage.variant(dtype):
                band = "causal" if self.is_banded else "full"
                return f"attention {self.program.value}, {dtype}, dim {dim}, {storage.value}, {band}"
        return ""


# Returns one program's kernels that fit a GPU's shared memory, `by_name`. The first is the default.
Candidates = Callable[[Gpu, KernelCase], Mapping[str, AnySpec]]


class GpuBackend(Backend, Protocol):
    """A `Backend` whose tiles can be tuned."""

    def serving(self, program: Program, variant: Variant, dims: Dims) -> "GpuBackend": ...

    def candidates(self, program: Program) -> Candidates[CudaSpec]: ...


def choose_kernel(
    platform: GpuPlatform, program: Program, work: Workload, candidates: Candidates[AnySpec]
) -> AnySpec:
    """Returns the candidate that should run a call."""
    has_band = program is not Program.DECODE and is_banded(work.problem.mask)  # decode is tuned without one
    case = KernelCase(program, work.variant, platform.padded_dims(work), has_band)
    return cast(AnySpec, choose_for_case(platform.target, case, candidates))


@functools.lru_cache  # a call of a new shape usually has an earlier call's case
def choose_for_case(gpu: Gpu, case: KernelCase, candidates: Candidates[CudaSpec]) -> CudaSpec:
    """Returns the candidate that won in the GPU's tuning table, or else the first."""
    fitting = candidates(gpu, case)
    if not fitting:
        raise RuntimeError(
            f"{gpu} has too little shared memory for a {case.program.value} on {case.variant.dtype} "
            f"heads of {max(case.dims)}: use smaller heads, a 16-bit dtype, or the CPU"
        )
    return gpu.choose(case.name, fitting)


def by_name(family: str, specs: Iterable[AnySpec]) -> dict[str, AnySpec]:
    """Names a back end's candidates. Stored tuning tables hold these names."""
    return {f"{family} {spec.queries}x{spec.keys} on {spec.threads}": spec for spec in specs}


def tiles_for(dims: Dims, table: TileTable, wide: list[Tile]) -> list[Tile]:
    """Returns the tiles of the narrowest class that holds these heads, or else the `wide` ones."""
    for widest, tiles in table.items():
        if max(dims) <= widest:
            return tiles
    return wide
