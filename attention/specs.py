"""What an attention kernel is compiled for. Lengths, strides, windows and scales are run-time values."""

from dataclasses import dataclass

from fused_softmax.runtime.spec import Spec

GPU_VECTOR = 8  # 16-bit elements in a load
TOTALS = 4  # floats for each query in a GPU's backward: a `QueryTotals`, padded to one load
DROPOUT_LEVELS = 2**24  # the resolution of dropout_p
_RAGGED = ("cu_seqlens_k", "cache_seqlens", "cache_leftpad", "cache_batch_idx", "block_table")


@dataclass(frozen=True)
class Variant:
    """What is computed, on any back end."""

    dtype: str
    optional: tuple[tuple[str, str], ...] = ()  # (name, dtype) of each optional tensor that is given
    scales_first: bool = False  # the scale is applied to the scores, rather than for free inside exp
    softcap: bool = False
    score_mod: str = ""
    mask_mod: str = ""
    captured: tuple[tuple[str, int], ...] = ()  # (dtype, rank) of each tensor that the mods read

    @property
    def has_mods(self) -> bool:
        return bool(self.score_mod or self.mask_mod)

    @property
    def is_ragged(self) -> bool:
        """Whether a sequence's keys can end before their tensor does, with anything at all after them."""
        return any(map(self.has, _RAGGED))

    def has(self, name: str) -> bool:
        return name in dict(self.optional)


@dataclass(frozen=True)
class CpuSpec(Spec):
    variant: Variant
    paired: bool  # products use the bfloat16 dot-product instruction
    queries: int
    keys: int


class CpuForward(CpuSpec):
    program = "attention.cpu.forward:forward"


class CpuBackward(CpuSpec):
    program = "attention.cpu.backward:backward"


class CpuDecode(CpuSpec):
    program = "attention.cpu.decode:decode"


@dataclass(frozen=True)
class CudaSpec(Spec):
    variant: Variant
    dim: int
    value_dim: int
    queries: int
    keys: int
    threads: int
    wgmma: bool = False
    tma: bool = False  # a producer warpgroup loads by TMA; otherwise every thread does, by cp.async


class CudaForward(CudaSpec):
    program = "attention.cuda.forward:forward"


class CudaBackward(CudaSpec):
    program = "attention.cuda.backward:backward"


class CudaDecode(CudaSpec):
    program = "attention.cuda.decode:decode"


@dataclass(frozen=True)
class HopperSpec(CudaSpec):
    """`threads` counts the consumers. The producer warpgroup comes on top."""

    wgmma: bool = True
    tma: bool = True
    stages: int = 2

    @property
    def launched(self) -> int:
        return self.threads + 128


class HopperForward(HopperSpec):
    program = "attention.cuda.hopper.forward:forward"


class HopperBackward(HopperSpec):
    program = "attention.cuda.hopper.backward:backward"


@dataclass(frozen=True)
class CudaRowDots(Spec):
    program = "attention.cuda.row_dots:row_dots"

    dtype: str
    width: int


@dataclass(frozen=True)
class MergeSpec(Spec):
    dtype: str
    out_dtype: str


class CpuMerge(MergeSpec):
    program = "attention.cpu.merge:merge"


class CudaMerge(MergeSpec):
    program = "attention.cuda.merge:merge"


@dataclass(frozen=True)
class AppendSpec(Spec):
    variant: Variant
    interleaved: bool


class CpuAppend(AppendSpec):
    program = "attention.cpu.append:append"


class CudaAppend(AppendSpec):
    program = "attention.cuda.append:append"


def tile_width(dim: int) -> int:
    """A head's width in a GPU tile. Loads fill the excess with zeros."""
    return -(-dim // 32) * 32


def tile_pitch(dim: int, wgmma: bool = False) -> int:
    """The distance between a shared tile's rows. Without wgmma's swizzle, padding avoids bank conflicts."""
    return tile_width(dim) + (0 if wgmma else GPU_VECTOR)
