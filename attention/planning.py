"""Chooses kernels, their tiles and the division of work, from shapes and the machine alone."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from attention import specs
from attention.problem import LARGEST_TILE
from attention.specs import CpuSpec, CudaSpec, Variant, tile_pitch
from fused_softmax.runtime.targets import Cpu, Gpu, Target, threads_for

# The widest head of a class -> (queries, keys, threads). The default is the first that fits in memory.
Tiles = dict[int, list[tuple[int, int, int]]]
_FORWARD_WGMMA: Tiles = {128: [(128, 128, 256)], 256: [(128, 64, 256), (128, 32, 256)]}
_FORWARD_MMA: Tiles = {256: [(128, 64, 256), (64, 64, 128), (64, 32, 128)]}
_FORWARD_MMA_PLAIN: Tiles = {96: [(128, 64, 128)], **_FORWARD_MMA}  # 32 rows a warp leave no spare register
_BACKWARD: Tiles = {128: [(64, 128, 256), (64, 64, 256)], 256: [(64, 64, 256), (32, 32, 128)]}
_DECODE: Tiles = {128: [(64, 64, 128), (64, 128, 128)], 256: [(64, 64, 128), (64, 32, 128)]}
# These have not passed on real hardware, so only a tuning table selects them.
_HOPPER_FORWARD = {
    64: [(192, 128, 384), (128, 128, 256)],
    128: [(128, 128, 256), (128, 176, 256)],
    256: [(128, 80, 256), (128, 64, 256)],
}
_HOPPER_BACKWARD = {64: [(128, 128, 256)], 128: [(64, 128, 256)]}

# The optional tensors of the variants that the tuner tries. No other variant takes their winners.
TUNED_STORAGE = {
    "dense": (),
    "packed": (("cu_seqlens_q", "int32"), ("cu_seqlens_k", "int32")),
    "cached": (("cache_seqlens", "int32"),),
}

_GPU_BLOCKS = 512  # enough to fill any GPU a few times
_L2_BYTES = 2**25  # that keys and values may take
_PRODUCTS_PER_THREAD, _PRODUCTS_PER_SPLIT = 2**15, 2**21  # that are worth waking a thread for, and a merge
_FEWEST_AT_ONCE = 2048  # keys, that are worth a pass over the queries
_MOST_SPLITS = 64
_MOST_COPIES = 16  # of a gradient, in a deterministic backward pass


def forward(
    variant: Variant, dims: tuple[int, int], target: Target, banded: bool = False
) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuForward(variant, _pairs(variant, target), *_cpu_tile(variant))
    return _chosen("forward", variant, dims, target, banded)


def backward(
    variant: Variant, dims: tuple[int, int], target: Target, banded: bool = False
) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuBackward(variant, _pairs(variant, target), *_cpu_tile(variant))
    return _chosen("backward", variant, dims, target, banded)


def decode(variant: Variant, dims: tuple[int, int], target: Target) -> CpuSpec | CudaSpec:
    if isinstance(target, Cpu):
        return specs.CpuDecode(variant, _pairs(variant, target), queries=32, keys=256)
    return _chosen("decode", variant, dims, target, False)


def case_name(program: str, variant: Variant, dims: tuple[int, int], banded: bool) -> str:
    """The entry of a tuning table, if there can be one. It has no length: a new one must compile nothing."""
    for storage, optional in TUNED_STORAGE.items():
        if variant == Variant(variant.dtype, optional) and dims[0] == dims[1]:
            shape = f"dim {dims[0]}, {storage}, {'causal' if banded else 'full'}"
            return f"attention {program}, {variant.dtype}, {shape}"
    return ""


def candidates(program: str, variant: Variant, dims: tuple[int, int], gpu: Gpu) -> dict[str, CudaSpec]:
    """By the names that tuning tables store. The first is the default."""
    kernels = {"forward": _gpu_forward, "backward": _gpu_backward, "decode": _gpu_decode}[program]
    return {
        f"{'hand-scheduled' if isinstance(spec, specs.HopperSpec) else 'portable'} "
        f"{spec.queries}x{spec.keys} on {spec.threads}": spec
        for spec in kernels(variant, dims, gpu)
    }


def heads_abreast(heads: int, bytes_per_head: float) -> int:
    """How many heads' tiles a GPU takes in order of length: as many as share the L2, in equal sections."""
    return math.ceil(heads / math.ceil(heads / max(_L2_BYTES // bytes_per_head, 1)))


def decodes(queries: int, num_splits: int, target: Target) -> bool:
    """Whether a call on a KV cache takes the decode program rather than the forward one."""
    return num_splits > 1 or queries <= (16 if isinstance(target, Cpu) else 32)


class DecodeShape(NamedTuple):
    batch: int
    queries: int
    heads: int
    kv_heads: int
    keys: int  # at most
    dims: int  # of a key and a value together


def decode_grid(
    shape: DecodeShape, splits: int, spec: CpuSpec | CudaSpec, target: Target
) -> tuple[int, int, int]:
    """The rows of an entry (see `decode_parameters`), the splits unless they are given, and CPU threads."""
    all_rows, rows = shape.batch * shape.heads * shape.queries, shape.heads // shape.kv_heads * shape.queries
    products, most_splits = all_rows * shape.keys * shape.dims, min(math.ceil(shape.keys / 256), _MOST_SPLITS)
    threads = threads_for(max(products // _PRODUCTS_PER_THREAD, 1))
    if isinstance(target, Cpu):  # as many key heads as a task has room for, while every thread still gets one
        most_splits = min(most_splits, max(products // _PRODUCTS_PER_SPLIT, 1))
        most = min(spec.queries // rows, all_rows // rows * (splits or most_splits) // threads)
        rows *= next((count for count in range(most, 1, -1) if shape.kv_heads % count == 0), 1)
    tasks = all_rows // rows * math.ceil(rows / spec.queries)
    wanted = _splits_to_balance(tasks, threads) if isinstance(target, Cpu) else math.ceil(_GPU_BLOCKS / tasks)
    splits = splits or min(wanted, most_splits)
    return rows, splits, min(threads, tasks * splits)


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


def keys_at_once(keys: int, copies: int) -> int:
    """For a CPU's backward: so few that all `copies` of their sums take a quarter of one for all keys."""
    return keys if copies == 1 else min(max(math.ceil(keys / (4 * copies)), _FEWEST_AT_ONCE), keys)


def _splits_to_balance(tasks: int, threads: int) -> int:
    """The fewest that give each thread the same number of tasks, or at least four."""
    return min(threads // math.gcd(tasks, threads), math.ceil(4 * threads / tasks))


def _cpu_tile(variant: Variant) -> tuple[int, int]:
    return 64, LARGEST_TILE if variant.has("visits") else 96


def _pairs(variant: Variant, cpu: Cpu) -> bool:
    return variant.dtype == "bfloat16" and cpu.simd == "avx512_bf16"


@functools.lru_cache(maxsize=256)
def _chosen(program: str, variant: Variant, dims: tuple[int, int], gpu: Gpu, banded: bool) -> CudaSpec:
    if fitting := candidates(program, variant, dims, gpu):
        return gpu.choose(case_name(program, variant, dims, banded), fitting)
    raise RuntimeError(f"{gpu} has too little shared memory for heads of {max(dims)}: use smaller heads")


def _gpu_forward(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    # TMA fills with zeros only past the tensor's end, and a NaN past a sequence's end must not be loaded.
    tma = gpu.has_wgmma and not variant.is_ragged and not variant.has("visits")
    plain = not variant.optional and not variant.softcap and not variant.has_mods
    table = _FORWARD_WGMMA if gpu.has_wgmma else _FORWARD_MMA_PLAIN if plain else _FORWARD_MMA
    pitch, value_pitch = (tile_pitch(dim, gpu.has_wgmma) for dim in dims)
    per_query = pitch + (value_pitch if value_pitch > pitch else 0)
    for tiles in _fitting(table, dims, gpu, per_query, per_key=(pitch + value_pitch) * (2 if tma else 1)):
        yield specs.CudaForward(variant, *dims, *tiles, wgmma=gpu.has_wgmma, tma=tma)
    if gpu.has_wgmma:
        yield from (specs.HopperForward(variant, *dims, *tiles) for tiles in _HOPPER_FORWARD.get(dims[0], ()))


def _gpu_backward(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    both = sum(map(tile_pitch, dims))  # besides: a query's totals, and two padded tiles of scores
    for tiles in _fitting(_BACKWARD, dims, gpu, both + 2 * specs.TOTALS, both + 2 * specs.GPU_VECTOR, 2):
        yield specs.CudaBackward(variant, *dims, *tiles)
    if gpu.has_wgmma:
        yield from (
            specs.HopperBackward(variant, *dims, *tiles) for tiles in _HOPPER_BACKWARD.get(dims[0], ())
        )


def _gpu_decode(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    pitch, value_pitch = map(tile_pitch, dims)
    for tiles in _fitting(_DECODE, dims, gpu, pitch, pitch + value_pitch):
        yield specs.CudaDecode(variant, *dims, *tiles)


def _fitting(
    table: Tiles, dims: tuple[int, int], gpu: Gpu, per_query: int, per_key: int, per_score: int = 0
) -> Iterator[tuple[int, int, int]]:
    """The counts are of 16-bit elements in shared memory."""
    for queries, keys, threads in next(tiles for widest, tiles in table.items() if max(dims) <= widest):
        if 2 * (queries * per_query + keys * per_key + queries * keys * per_score) <= gpu.shared_bytes:
            yield queries, keys, threads
