"""The choice among a GPU back end's tiles, by default or by a tuning table."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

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

    @classmethod
    def of(cls, platform: GpuPlatform, program: Program, work: Workload) -> "KernelCase":
        # A band hardly changes decode's work.
        has_band = program is not Program.DECODE and is_banded(work.problem.mask)
        return cls(program, work.variant, platform.padded_dims(work), has_band)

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

    def choose(self, gpu: Gpu, candidates: Mapping[str, AnySpec]) -> AnySpec:
        """Returns the candidate that won in the GPU's tuning table, or else the first."""
        if not candidates:
            raise RuntimeError(
                f"{gpu} has too little shared memory for a {self.program.value} on {self.variant.dtype} "
                f"heads of {max(self.dims)}: use smaller heads, a 16-bit dtype, or the CPU"
            )
        return gpu.choose(self.name, candidates)


class GpuBackend(Backend, Protocol):
    """A `Backend` whose tiles can be tuned."""

    def serving(self, program: Program, variant: Variant, dims: Dims) -> "GpuBackend": ...

    def candidates(self, case: KernelCase) -> Mapping[str, CudaSpec]:
        """Returns the kernels that fit the GPU's shared memory, `by_name`. The first is the default."""


def by_name(family: str, specs: Iterable[AnySpec]) -> dict[str, AnySpec]:
    """Names a back end's candidates. Stored tuning tables hold these names."""
    return {f"{family} {spec.queries}x{spec.keys} on {spec.threads}": spec for spec in specs}


def tiles_for(dims: Dims, table: TileTable, wide: list[Tile]) -> list[Tile]:
    """Returns the tiles of the narrowest class that holds these heads, or else the `wide` ones."""
    for widest, tiles in table.items():
        if max(dims) <= widest:
            return tiles
    return wide
