"""The tiles of the mma.sync kernels: the candidates that fit a GPU's shared memory, the default first."""

from collections.abc import Iterator
from dataclasses import replace

from attention.kernels.gpu.specs import WIDEST_STRIP, CudaSpec, tile_width
from attention.kernels.sm80.specs import (
    MmaBackward,
    MmaDecode,
    MmaForward,
    MmaHvp,
    MmaJvp,
    MmaSparseBackward,
    MmaWeights,
)
from attention.kernels.specs import Goal
from attention.kernels.variant import Variant
from attention.options import BLOCK_TABLE, DWEIGHTS
from attention.plan.gpu.tiles import AnySpec, Candidates, KernelCase, Tile, TileTable, by_name, tiles_for
from attention.plan.protocols import Program
from attention.plan.workload import Dims
from fused_softmax.runtime.targets import Gpu

_FAMILY = "portable"

_FORWARD: TileTable = {256: [(128, 64, 256), (64, 64, 128), (64, 32, 128)]}
# With 32 rows, a warp uses each fragment of K and V twice. That leaves no register for any option.
_FORWARD_TALL: TileTable = {
    96: [(128, 64, 128), *_FORWARD[256]],
    128: [(128, 64, 128), (128, 32, 128), *_FORWARD[256]],
    256: _FORWARD[256],
}
# An SM needs two of those blocks, so that one's softmax runs under the other's products.
_TWO_BLOCKS_BYTES = 2 * 2**16
_FORWARD_TALL_SMALL: TileTable = {**_FORWARD_TALL, 128: [(128, 32, 128), (128, 64, 128), *_FORWARD[256]]}
_FORWARD_FLOAT32: TileTable = {256: [(64, 32, 128), (128, 32, 256), (64, 16, 128), (32, 16, 64)]}
_DECODE: TileTable = {128: [(64, 64, 128), (64, 128, 128)], 256: [(64, 64, 128), (64, 32, 128)]}

_BACKWARD: TileTable = {
    128: [(64, 128, 256), (64, 64, 256)],
    256: [(64, 64, 256), (64, 32, 256), (32, 32, 128)],
}
_BACKWARD_BARE: TileTable = {64: [(128, 128, 256), *_BACKWARD[128]], **_BACKWARD}
# Reading the weights' gradients beside a bias leaves a head of 128 no registers for 128 keys.
_BACKWARD_OF_WEIGHTS: TileTable = {64: _BACKWARD[128], 256: _BACKWARD[256]}
_BACKWARD_FLOAT32: TileTable = {
    64: [(32, 64, 128), (64, 64, 256)],
    128: [(64, 64, 256), (32, 64, 128), (32, 32, 128)],
    256: [(32, 32, 128), (16, 16, 32)],
}

# A tile's rows are a query's heads. The more it has, the fewer atomic additions each key takes.
_SPARSE_BACKWARD: TileTable = {128: [(64, 64, 256)], 256: [(64, 32, 256), (32, 32, 256)]}
_SPARSE_BACKWARD_FLOAT32: TileTable = {256: [(32, 32, 256), (16, 16, 64)]}

# The last fits every GPU, with the widest heads in float32.
_WEIGHTS = [(64, 64, 128), (64, 32, 128), (32, 32, 64), (16, 16, 32)]

# Past `WIDEST_STRIP`, several warps share each row of an accumulator.
_WIDE_FORWARD = [(64, 32, 256), (32, 32, 128), (32, 16, 128), (16, 16, 64)]
_WIDE_BACKWARD = [(32, 32, 256), (16, 32, 128), (16, 16, 64)]
# With 16 keys, all eight warps lie side by side in dK, and take 8 columns at a time.
_LINE = 64
_WIDE_SPARSE_BACKWARD = [(64, 16, 256), *_WIDE_BACKWARD]

# O and O' take a register per column. Past 128 columns, several warps must therefore share each row.
_JVP: TileTable = {
    64: [(64, 64, 128), (64, 32, 128)],
    128: [(64, 32, 128), (64, 16, 128), (32, 16, 64)],
    256: [(64, 32, 256), (32, 32, 128), (32, 16, 128), (16, 16, 64)],
}
_JVP_SHORT_STEPS: TileTable = {**_JVP, 128: _JVP[128][1:]}  # from sm_90 on, 32 keys spill
_WIDE_JVP = [(32, 32, 256), (16, 32, 128), (16, 16, 64)]
_HVP: TileTable = {
    128: [(64, 64, 256), (64, 32, 256), *_WIDE_BACKWARD],
    256: [(64, 32, 256), *_WIDE_BACKWARD],
}

# Of a thread's 255 registers, those that the backward can spend on tiles.
_TILE_REGISTERS = 160
_TILE_REGISTERS_WITH_OPTIONS = 144
_RESIDENT_THREADS = 256  # that an SM has so many registers for
_MAX_KEYS_PER_WARP = 32  # in the backward's S and dP
_HALVES_PER_REGISTER = 64  # one register of each of a warp's lanes holds so many 16-bit elements


def forward_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaForward]:
    variant = case.variant
    if variant.dtype == "float32":
        table = _FORWARD_FLOAT32
    elif not variant.has_bare_scores or variant.has(BLOCK_TABLE) or variant.float8:
        table = _FORWARD
    elif gpu.shared_bytes < _TWO_BLOCKS_BYTES or gpu.capability >= 100:  # for Blackwell, 64 keys spill
        table = _FORWARD_TALL_SMALL
    else:
        table = _FORWARD_TALL
    return _fitting(MmaForward, tiles_for(case.dims, table, _WIDE_FORWARD), gpu, case)


def decode_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaDecode]:
    table = _FORWARD_FLOAT32 if case.variant.dtype == "float32" else _DECODE
    return _fitting(MmaDecode, tiles_for(case.dims, table, _WIDE_FORWARD), gpu, case)


def backward_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaBackward]:
    if case.variant.dtype == "float32":
        table = _BACKWARD_FLOAT32
    elif case.variant.has_bare_scores:
        table = _BACKWARD_BARE
    elif case.variant.has(DWEIGHTS):
        table = _BACKWARD_OF_WEIGHTS
    else:
        table = _BACKWARD
    return by_name(_FAMILY, _backward_kernels(table, gpu, case))


def sparse_backward_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaSparseBackward]:
    table = _SPARSE_BACKWARD_FLOAT32 if case.variant.dtype == "float32" else _SPARSE_BACKWARD
    has_whole_lines = all(tile_width(dim) % _LINE == 0 for dim in case.dims)
    wide = _WIDE_SPARSE_BACKWARD if has_whole_lines else _WIDE_BACKWARD
    return _fitting(MmaSparseBackward, tiles_for(case.dims, table, wide), gpu, case)


def weights_kernel(gpu: Gpu, variant: Variant, dims: Dims, goal: Goal) -> MmaWeights:
    specs = (MmaWeights(variant, *tile, *dims, goal) for tile in _WEIGHTS)
    return next(spec for spec in specs if spec.shared_bytes <= gpu.shared_bytes)


def jvp_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaJvp]:
    table = _JVP_SHORT_STEPS if gpu.capability >= 90 else _JVP
    return _fitting(MmaJvp, tiles_for(case.dims, table, _WIDE_JVP), gpu, case)


def hvp_candidates(gpu: Gpu, case: KernelCase) -> dict[str, MmaHvp]:
    return _fitting(MmaHvp, tiles_for(case.dims, _HVP, _WIDE_BACKWARD), gpu, case)


CANDIDATES: dict[Program, Candidates[CudaSpec]] = {
    Program.FORWARD: forward_candidates,
    Program.DECODE: decode_candidates,
    Program.BACKWARD: backward_candidates,
}


def _fitting(kind: type[AnySpec], tiles: list[Tile], gpu: Gpu, case: KernelCase) -> dict[str, AnySpec]:
    specs = [kind(case.variant, *tile, *case.dims) for tile in tiles]
    return by_name(_FAMILY, (spec for spec in specs if spec.shared_bytes <= gpu.shared_bytes))


def _backward_kernels(table: TileTable, gpu: Gpu, case: KernelCase) -> Iterator[MmaBackward]:
    for queries, keys, threads in tiles_for(case.dims, table, _WIDE_BACKWARD):
        single = MmaBackward(
            case.variant,
            queries,
            keys,
            threads,
            *case.dims,
            holds_v=_has_registers_for_v(case, queries, keys, threads),
            stages=1,
            has_vector_atomics=gpu.capability >= 90,
        )
        blocks_per_sm = min(gpu.shared_bytes // single.shared_bytes, _RESIDENT_THREADS // threads)
        if not blocks_per_sm:
            continue
        # A second stage must not cost an SM a block, and the widest heads have no registers to address it.
        double = replace(single, stages=2)
        has_room = max(case.dims) < WIDEST_STRIP and blocks_per_sm * double.shared_bytes <= gpu.shared_bytes
        yield double if has_room else single


def _has_registers_for_v(case: KernelCase, queries: int, keys: int, threads: int) -> bool:
    """Whether the backward can keep V in registers, which saves shared memory and a tenth of its reads."""
    if case.variant.dtype == "float32" or max(case.dims) > WIDEST_STRIP:
        return False
    width, value_width = map(tile_width, case.dims)
    accumulators = keys * (width + value_width + 2 * queries) // threads  # dK, dV, S and dP
    v = min(keys // 2, _MAX_KEYS_PER_WARP) * value_width // _HALVES_PER_REGISTER
    available = _TILE_REGISTERS if case.variant.has_bare_scores else _TILE_REGISTERS_WITH_OPTIONS
    return accumulators + v <= available
