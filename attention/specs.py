"""What an attention kernel is compiled for. Lengths, strides, windows and scales are run-time values."""

from dataclasses import dataclass

from fused_softmax.runtime.spec import Spec

GPU_VECTOR = 8  # 16-bit elements in a load


@dataclass(frozen=True)
class Variant:
    """What is computed, on any back end."""

    dtype: str
    scales_first: bool  # the scale is applied to the scores, rather than for free inside the exponential


@dataclass(frozen=True)
class CpuSpec(Spec):
    variant: Variant
    paired: bool  # products use the bfloat16 dot-product instruction
    queries: int
    keys: int


@dataclass(frozen=True)
class CpuForward(CpuSpec):
    program = "attention.cpu.forward:forward"


@dataclass(frozen=True)
class CudaSpec(Spec):
    variant: Variant
    dim: int
    queries: int
    keys: int
    threads: int
    wgmma: bool
    tma: bool  # a producer warpgroup loads by TMA; otherwise every thread does, by cp.async


@dataclass(frozen=True)
class CudaForward(CudaSpec):
    program = "attention.cuda.forward:forward"


def tile_width(dim: int) -> int:
    """A head's width in a GPU tile. Loads fill the excess with zeros."""
    return -(-dim // 32) * 32
