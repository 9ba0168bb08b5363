"""Chooses kernels, their tiles and the division of work, from shapes and the machine alone."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from attention.kernels import specs
from attention.kernels.specs import CpuSpec, CudaSpec, HopperSpec, Variant, tile_pitch
from attention.problem import LARGEST_TILE
from fused_softmax.runtime.targets import Cpu, Gpu, Target, threads_for

# The widest head of a class -> (queries, keys, threads). The default is the first that fits in memory.
Tiles = dict[int, list[tuple[int, int, int]]]
_FORWARD_MMA: Tiles = {256: [(128, 64, 256), (64, 64, 128), (64, 32, 128)]}
_FORWARD_MMA_PLAIN: Tiles = {96: [(128, 64, 128)], **_FORWARD_MMA}  # 32 rows a warp leave no spare register
_BACKWARD: Tiles = {128: [(64, 128, 256), (64, 64, 256)], 256: [(64, 64, 256), (32, 32, 128)]}
_DECODE: Tiles = {128: [(64, 64, 128), (64, 128, 128)], 256: [(64, 64, 128), (64, 32, 128)]}
_HOPPER_FORWARD: Tiles = {
    128: [(128, 128, 256), (128, 176, 256)],
    192: [(128, 128, 256), (128, 96, 256), (128, 64, 256)],
    256: [(128, 80, 256), (128, 64, 256)],
}
_HOPPER_FORWARD_PLAIN: Tiles = {64: [(192, 128, 384), (128, 128, 256)], **_HOPPER_FORWARD}
_HOPPER_FORWARD_COSTLY: Tiles = {**_HOPPER_FORWARD, 256: [(128, 64, 256)]}
_HOPPER_BACKWARD: Tiles = {128: [(64, 128, 256)], 256: [(64, 64, 256)]}
_HOPPER_BACKWARD_PLAIN: Tiles = {64: [(128, 128, 256), (64, 128, 256)], **_HOPPER_BACKWARD}
_HOPPER_BACKWARD_COSTLY: Tiles = {256: [(64, 64, 256)]}
_HOPPER_DECODE: Tiles = {128: [(64, 128, 128), (64, 64, 128)], 256: [(64, 64, 128)]}
# The stages of the tiles that pass and of the one that stays, in order of preference.
_STAGES, _DECODE_STAGES = [(2, 2), (2, 1)], [(4, 2), (4, 1), (3, 2), (3, 1)]

# The optional tensors of the variants that the tuner tries. No other variant takes their winners.
TUNED_STORAGE = {
    "dense": (),
    "packed": (("cu_seqlens_q", "int32"), ("cu_seqlens_k", "int32")),
    "cached": (("cache_seqlens", "int32"),),
}

_BLOCKS_PER_SM = 4  # of the portable decode, to keep enough loads in flight
_BUSY = 0.85  # the share of the SMs' time that a persistent decode should use
_L2_BYTES = 2**25  # that keys and values may take
_PRODUCTS_PER_THREAD, _PRODUCTS_PER_SPLIT = 2**15, 2**21  # that are worth waking a thread for, and a merge
_FEWEST_AT_ONCE = 2048  # keys, that are worth a pass over the queries
_MOST_SPLITS = 64  # on a CPU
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
        f"{'hand-scheduled' if isinstance(spec, HopperSpec) else 'portable'} "
        f"{spec.queries}x{spec.keys} on {spec.threads}": spec
        for spec in kernels(variant, dims, gpu)
    }


def l2_swizzle(heads: int, bytes_per_head: float) -> int:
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
    products, most_splits = all_rows * shape.keys * shape.dims, math.ceil(shape.keys / 256)
    threads = threads_for(max(products // _PRODUCTS_PER_THREAD, 1))
    if isinstance(target, Cpu):  # as many key heads as a task has room for, while every thread still gets one
        most_splits = min(most_splits, _MOST_SPLITS, max(products // _PRODUCTS_PER_SPLIT, 1))
        most = min(spec.queries // rows, all_rows // rows * (splits or most_splits) // threads)
        rows *= next((count for count in range(most, 1, -1) if shape.kv_heads % count == 0), 1)
    tasks = all_rows // rows * math.ceil(rows / spec.queries)
    wanted = _splits_to_balance(tasks, threads) if isinstance(target, Cpu) else _splits_to_fill(tasks, target)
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
        _splits_to_balance(tasks, threads)
        if isinstance(target, Cpu)
        else math.ceil(2 * target.processors / tasks)
    )
    return Workers(batch, kv_heads, min(wanted, tiles, _MOST_COPIES))


def keys_at_once(keys: int, copies: int) -> int:
    """For a CPU's backward: so few that all `copies` of their sums take a quarter of one for all keys."""
    return keys if copies == 1 else min(max(math.ceil(keys / (4 * copies)), _FEWEST_AT_ONCE), keys)


def _splits_to_balance(tasks: int, threads: int) -> int:
    """The fewest that give each thread the same number of tasks, or at least four."""
    return min(threads // math.gcd(tasks, threads), math.ceil(4 * threads / tasks))


def _splits_to_fill(tasks: int, gpu: Gpu) -> int:
    """On Hopper, where one block keeps an SM's loads in flight, the fewest whose waves are nearly full."""
    sms = gpu.processors
    if not gpu.has_wgmma:
        return min(math.ceil(_BLOCKS_PER_SM * sms / tasks), sms)
    return next(n for n in range(1, sms + 1) if tasks * n >= _BUSY * sms * math.ceil(tasks * n / sms))


def _cpu_tile(variant: Variant) -> tuple[int, int]:
    return 64, LARGEST_TILE if variant.has("block_lists") else 96


def _pairs(variant: Variant, cpu: Cpu) -> bool:
    return variant.dtype == "bfloat16" and cpu.simd == "avx512_bf16"


@functools.lru_cache(maxsize=256)
def _chosen(program: str, variant: Variant, dims: tuple[int, int], gpu: Gpu, banded: bool) -> CudaSpec:
    if fitting := candidates(program, variant, dims, gpu):
        return gpu.choose(case_name(program, variant, dims, banded), fitting)
    raise RuntimeError(f"{gpu} has too little shared memory for heads of {max(dims)}: use smaller heads")


def _gpu_forward(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    if gpu.has_wgmma:
        table = _HOPPER_FORWARD_PLAIN if variant.is_plain else _HOPPER_FORWARD
        table = _HOPPER_FORWARD_COSTLY if variant.is_costly else table
        return _hopper(specs.HopperForward, table, _STAGES, variant, dims, gpu)
    table = _FORWARD_MMA_PLAIN if variant.is_plain and not variant.optional else _FORWARD_MMA
    pitch, value_pitch = map(tile_pitch, dims)
    per_query = pitch + (value_pitch if value_pitch > pitch else 0)
    fitting = _fitting(table, dims, gpu, per_query, pitch + value_pitch)
    return (specs.CudaForward(variant, *dims, *tiles) for tiles in fitting)


def _gpu_backward(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    if gpu.has_wgmma:
        table = _HOPPER_BACKWARD_PLAIN if variant.is_plain else _HOPPER_BACKWARD
        table = _HOPPER_BACKWARD_COSTLY if variant.is_costly and variant.needs_products else table
        return _hopper(specs.HopperBackward, table, _STAGES, variant, dims, gpu)
    both = sum(map(tile_pitch, dims))  # besides: a query's totals, and two padded tiles of scores
    fitting = _fitting(_BACKWARD, dims, gpu, both + 2 * specs.TOTALS, both + 2 * specs.GPU_VECTOR, 2)
    return (specs.CudaBackward(variant, *dims, *tiles) for tiles in fitting)


def _gpu_decode(variant: Variant, dims: tuple[int, int], gpu: Gpu) -> Iterator[CudaSpec]:
    if gpu.has_wgmma:
        return _hopper(specs.HopperDecode, _HOPPER_DECODE, _DECODE_STAGES, variant, dims, gpu)
    pitch, value_pitch = map(tile_pitch, dims)
    fitting = _fitting(_DECODE, dims, gpu, pitch, pitch + value_pitch)
    return (specs.CudaDecode(variant, *dims, *tiles) for tiles in fitting)


def _hopper(
    kind: type[HopperSpec],
    table: Tiles,
    stages: list[tuple[int, int]],
    variant: Variant,
    dims: tuple[int, int],
    gpu: Gpu,
) -> Iterator[CudaSpec]:
    for tiles in _of_class(table, dims):
        if LARGEST_TILE % tiles[1] == 0 or not variant.has("block_lists"):
            kernels = (kind(variant, *dims, *tiles, *counts) for counts in stages)
            yield from [spec for spec in kernels if spec.shared_bytes <= gpu.shared_bytes][:1]


def _of_class(table: Tiles, dims: tuple[int, int]) -> list[tuple[int, int, int]]:
    return next(tiles for widest, tiles in table.items() if max(dims) <= widest)


def _fitting(
    table: Tiles, dims: tuple[int, int], gpu: Gpu, per_query: int, per_key: int, per_score: int = 0
) -> Iterator[tuple[int, int, int]]:
    """The counts are of 16-bit elements in shared memory."""
    for queries, keys, threads in _of_class(table, dims):
        if 2 * (queries * per_query + keys * per_key + queries * keys * per_score) <= gpu.shared_bytes:
            yield queries, keys, threads
