"""Chooses kernels, their tiles and the division of work, from shapes and the machine alone."""

import math
from dataclasses import dataclass

from attention import specs
from attention.problem import LARGEST_TILE
from attention.specs import CpuSpec, CudaSpec, Variant, tile_pitch
from fused_softmax.runtime.targets import Cpu, Gpu, Target

# The widest head of a class -> (queries, keys, threads). The first that fits the shared memory is taken.
Tiles = dict[int, list[tuple[int, int, int]]]
_FORWARD_WGMMA: Tiles = {128: [(128, 128, 256)], 256: [(128, 64, 256), (128, 32, 256)]}
_FORWARD_MMA: Tiles = {256: [(128, 64, 256), (64, 64, 128), (64, 32, 128)]}
_FORWARD_MMA_PLAIN: Tiles = {96: [(128, 64, 128)], **_FORWARD_MMA}  # 32 rows a warp leave no spare register
_BACKWARD: Tiles = {128: [(64, 128, 256), (64, 64, 256)], 256: [(64, 64, 256), (32, 32, 128)]}
_DECODE: Tiles = {256: [(64, 64, 128), (64, 32, 128)]}

_GPU_BLOCKS = 512  # enough to fill any GPU a few times
_MOST_SPLITS = 64
_MOST_COPIES = 16  # of a gradient, in a deterministic backward pass


def forward(variant: Variant, dims: tuple[int, int], target: Target) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuForward(variant, _pairs(variant, target), *_cpu_tile(variant))
    # TMA fills with zeros only past the tensor's end, and a NaN past a sequence's end must not be loaded.
    tma = target.has_wgmma and not variant.is_ragged and not variant.has("visits")
    plain = not variant.optional and not variant.softcap and not variant.has_mods
    table = _FORWARD_WGMMA if target.has_wgmma else _FORWARD_MMA_PLAIN if plain else _FORWARD_MMA
    pitch, value_pitch = (tile_pitch(dim, target.has_wgmma) for dim in dims)
    per_query = pitch + (value_pitch if value_pitch > pitch else 0)
    tiles = _fitting(table, dims, target, per_query, per_key=(pitch + value_pitch) * (2 if tma else 1))
    return specs.CudaForward(variant, *dims, *tiles, wgmma=target.has_wgmma, tma=tma)


def backward(variant: Variant, dims: tuple[int, int], target: Target) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuBackward(variant, _pairs(variant, target), *_cpu_tile(variant))
    both = sum(map(tile_pitch, dims))  # besides: a query's totals, and two padded tiles of scores
    tiles = _fitting(_BACKWARD, dims, target, both + 2 * specs.TOTALS, both + 2 * specs.GPU_VECTOR, per_score=2)
    return specs.CudaBackward(variant, *dims, *tiles)


def decode(variant: Variant, dims: tuple[int, int], target: Target) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuDecode(variant, paired=False, queries=8, keys=256)
    pitch, value_pitch = map(tile_pitch, dims)
    return specs.CudaDecode(variant, *dims, *_fitting(_DECODE, dims, target, pitch, pitch + value_pitch))


def decodes(queries: int, num_splits: int, target: Target) -> bool:
    """Whether a call on a KV cache takes the decode program rather than the forward one."""
    return num_splits > 1 or queries <= (16 if isinstance(target, Cpu) else 32)


def decode_splits(tasks: int, capacity: int, threads: int, target: Target) -> int:
    wanted = _splits_to_balance(tasks, threads) if isinstance(target, Cpu) else math.ceil(_GPU_BLOCKS / tasks)
    return min(wanted, math.ceil(capacity / 256), _MOST_SPLITS)


@dataclass(frozen=True)
class Workers:
    """The grid of a backward program; see `operands.gradients.Worker`."""

    batch_workers: int
    head_workers: int
    splits: int

    @property
    def count(self) -> int:
        return self.batch_workers * self.head_workers * self.splits


def exclusive_workers(batch: int, kv_heads: int, tiles: int, threads: int, target: Target) -> Workers:
    """For when each split gets its own copy of the summed gradients, so that few are wanted."""
    tasks = batch * kv_heads
    wanted = (
        _splits_to_balance(tasks, threads) if isinstance(target, Cpu) else math.ceil(_GPU_BLOCKS / 2 / tasks)
    )
    return Workers(batch, kv_heads, min(wanted, tiles, _MOST_COPIES))


def _splits_to_balance(tasks: int, threads: int) -> int:
    """The fewest that give each thread the same number of tasks, or at least four."""
    return min(threads // math.gcd(tasks, threads), math.ceil(4 * threads / tasks))


def _cpu_tile(variant: Variant) -> tuple[int, int]:
    return 64, LARGEST_TILE if variant.has("visits") else 96


def _pairs(variant: Variant, cpu: Cpu) -> bool:
    return variant.dtype == "bfloat16" and cpu.simd == "avx512_bf16"


def _fitting(
    table: Tiles, dims: tuple[int, int], gpu: Gpu, per_query: int, per_key: int, per_score: int = 0
) -> tuple[int, int, int]:
    """The counts are of 16-bit elements in shared memory."""
    for queries, keys, threads in next(tiles for widest, tiles in table.items() if max(dims) <= widest):
        if 2 * (queries * per_query + keys * per_key + queries * keys * per_score) <= gpu.shared_bytes:
            return queries, keys, threads
    raise RuntimeError(f"{gpu} has too little shared memory for heads of {max(dims)}: use smaller heads")
