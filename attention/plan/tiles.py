"""The tiles of the GPU kernels: the candidates that fit a GPU's shared memory, and the choice among them."""

from collections.abc import Iterator
from dataclasses import replace

from attention.kernels.gpu.specs import WIDEST_STRIP, CudaSpec, tile_width
from attention.kernels.sm80.specs import MmaBackward, MmaDecode, MmaForward, StreamingSpec
from attention.kernels.sm90.specs import HopperBackward, HopperDecode, HopperForward, HopperSpec
from attention.kernels.variant import Variant
from attention.problem import LARGEST_TILE
from fused_softmax.runtime.targets import Gpu

Dims = tuple[int, ...]  # the head dimensions of keys and of values

# The widest head of a class -> (queries, keys, threads). The default is the first that fits in memory.
Tiles = dict[int, list[tuple[int, int, int]]]
_FORWARD_MMA: Tiles = {256: [(128, 64, 256), (64, 64, 128), (64, 32, 128)]}
# With 32 rows, a warp uses each fragment of K and V twice. That leaves no register for any option.
_FORWARD_MMA_PLAIN: Tiles = {
    96: [(128, 64, 128), *_FORWARD_MMA[256]],
    128: [(128, 64, 128), (128, 32, 128), *_FORWARD_MMA[256]],
    256: _FORWARD_MMA[256],
}
# An SM needs two of those blocks, so that one's softmax runs under the other's products.
_TWO_BLOCKS_BYTES = 2 * 2**16
_FORWARD_MMA_PLAIN_SMALL: Tiles = {
    **_FORWARD_MMA_PLAIN,
    128: [(128, 32, 128), (128, 64, 128), *_FORWARD_MMA[256]],
}
_BACKWARD: Tiles = {128: [(64, 128, 256), (64, 64, 256)], 256: [(64, 64, 256), (64, 32, 256), (32, 32, 128)]}
_BACKWARD_PLAIN: Tiles = {64: [(128, 128, 256), *_BACKWARD[128]], **_BACKWARD}
_DECODE: Tiles = {128: [(64, 64, 128), (64, 128, 128)], 256: [(64, 64, 128), (64, 32, 128)]}
_FORWARD_FLOAT32: Tiles = {256: [(64, 32, 128), (128, 32, 256), (64, 16, 128), (32, 16, 64)]}
_BACKWARD_FLOAT32: Tiles = {
    64: [(32, 64, 128), (64, 64, 256)],
    128: [(64, 64, 256), (32, 64, 128), (32, 32, 128)],
    256: [(32, 32, 128), (16, 16, 32)],
}
# Past `WIDEST_STRIP`, several warps share each row of an accumulator.
_WIDE_FORWARD = [(64, 32, 256), (32, 32, 128), (32, 16, 128), (16, 16, 64)]
_WIDE_BACKWARD = [(32, 32, 256), (16, 32, 128), (16, 16, 64)]
_WIDE_HOPPER = [(64, 64, 256), (64, 32, 256)]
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
# The pipeline stages of the inner loop's tiles and of the outer loop's, in order of preference.
_STAGES, _DECODE_STAGES = [(2, 2), (2, 1)], [(4, 2), (4, 1), (3, 2), (3, 1)]
_FLOAT8_STAGES, _WIDE_STAGES = [*_DECODE_STAGES, *_STAGES], [(3, 1), (2, 1), (1, 1)]

# Of a thread's 255 registers, those that the mma.sync backward can spend on tiles.
_TILE_REGISTERS, _TILE_REGISTERS_WITH_OPTIONS = 160, 144
_RESIDENT_THREADS = 256  # that an SM has so many registers for

# The optional tensors of the variants that the tuner tries. No other variant takes their winners.
TUNED_STORAGE = {
    "dense": (),
    "packed": (("cu_seqlens_q", "int32"), ("cu_seqlens_k", "int32")),
    "cached": (("cache_seqlens", "int32"),),
}


def uses_wgmma(gpu: Gpu, dtype: str, program: str, dims: Dims, float8: bool = False) -> bool:
    """Not where a wide head lacks registers.

    Its dK and dV would not fit them, with wgmma's 64 keys. Nor would its O, beside the warpgroup that widens
    a `float8` cache.
    """
    lacks_registers = max(dims) > WIDEST_STRIP and (program == "backward" or float8)
    return gpu.has_wgmma and dtype != "float32" and not lacks_registers


def choose(program: str, variant: Variant, dims: Dims, gpu: Gpu, banded: bool = False) -> CudaSpec:
    """`program` is "forward", "backward" or "decode"."""
    if fitting := candidates(program, variant, dims, gpu):
        return gpu.choose(case_name(program, variant, dims, banded), fitting)
    raise RuntimeError(
        f"{gpu} has too little shared memory for a {program} on {variant.dtype} heads of {max(dims)}: "
        "use smaller heads, a 16-bit dtype, or the CPU"
    )


def case_name(program: str, variant: Variant, dims: Dims, banded: bool) -> str:
    """The entry of a tuning table, if there can be one. It has no length: a new one must compile nothing."""
    for storage, optional in TUNED_STORAGE.items():
        if variant == Variant(variant.dtype, optional) and dims[0] == dims[1]:
            shape = f"dim {dims[0]}, {storage}, {'causal' if banded else 'full'}"
            return f"attention {program}, {variant.dtype}, {shape}"
    return ""


def candidates(program: str, variant: Variant, dims: Dims, gpu: Gpu) -> dict[str, CudaSpec]:
    """By the names that tuning tables store. The first is the default."""
    kernels = {"forward": _gpu_forward, "backward": _gpu_backward, "decode": _gpu_decode}[program]
    return {
        f"{'hand-scheduled' if isinstance(spec, HopperSpec) else 'portable'} "
        f"{spec.queries}x{spec.keys} on {spec.threads}": spec
        for spec in kernels(variant, dims, gpu)
    }


def _gpu_forward(variant: Variant, dims: Dims, gpu: Gpu) -> Iterator[CudaSpec]:
    if uses_wgmma(gpu, variant.dtype, "forward", dims, bool(variant.float8)):
        table = _HOPPER_FORWARD_PLAIN if variant.has_bare_scores else _HOPPER_FORWARD
        table = _HOPPER_FORWARD_COSTLY if variant.is_register_heavy else table
        return _hopper(HopperForward, table, _STAGES, variant, dims, gpu)
    if variant.dtype == "float32":
        table = _FORWARD_FLOAT32
    elif not variant.has_bare_scores or variant.has("block_table") or variant.float8:
        table = _FORWARD_MMA
    elif gpu.shared_bytes < _TWO_BLOCKS_BYTES or gpu.capability >= 100:  # for Blackwell, 64 keys spill
        table = _FORWARD_MMA_PLAIN_SMALL
    else:
        table = _FORWARD_MMA_PLAIN
    return _streaming(MmaForward, table, variant, dims, gpu)


def _gpu_backward(variant: Variant, dims: Dims, gpu: Gpu) -> Iterator[CudaSpec]:
    if uses_wgmma(gpu, variant.dtype, "backward", dims):
        table = _HOPPER_BACKWARD_PLAIN if variant.has_bare_scores else _HOPPER_BACKWARD
        table = _HOPPER_BACKWARD_COSTLY if variant.is_register_heavy and variant.grad_needs_scores else table
        return _hopper(HopperBackward, table, _STAGES, variant, dims, gpu)
    if variant.dtype == "float32":
        table = _BACKWARD_FLOAT32
    else:
        table = _BACKWARD_PLAIN if variant.has_bare_scores else _BACKWARD
    return _mma_backward(table, variant, dims, gpu)


def _gpu_decode(variant: Variant, dims: Dims, gpu: Gpu) -> Iterator[CudaSpec]:
    if uses_wgmma(gpu, variant.dtype, "decode", dims, bool(variant.float8)):
        return _hopper(HopperDecode, _HOPPER_DECODE, _DECODE_STAGES, variant, dims, gpu)
    table = _FORWARD_FLOAT32 if variant.dtype == "float32" else _DECODE
    return _streaming(MmaDecode, table, variant, dims, gpu)


def _hopper(
    kind: type[HopperSpec],
    table: Tiles,
    stages: list[tuple[int, int]],
    variant: Variant,
    dims: Dims,
    gpu: Gpu,
) -> Iterator[CudaSpec]:
    stages = _WIDE_STAGES if max(dims) > WIDEST_STRIP else _FLOAT8_STAGES if variant.float8 else stages
    for tiles in _of_class(table, dims) or _WIDE_HOPPER:
        if LARGEST_TILE % tiles[1] == 0 or not variant.has("block_lists"):
            kernels = (kind(variant, *tiles, dims[0], dims[1], *counts) for counts in stages)
            yield from [spec for spec in kernels if spec.shared_bytes <= gpu.shared_bytes][:1]


def _of_class(table: Tiles, dims: Dims) -> list[tuple[int, int, int]]:
    """Empty for a wide head."""
    return next((tiles for widest, tiles in table.items() if max(dims) <= widest), [])


def _streaming(
    kind: type[StreamingSpec], table: Tiles, variant: Variant, dims: Dims, gpu: Gpu
) -> Iterator[CudaSpec]:
    kernels = (kind(variant, *tiles, dims[0], dims[1]) for tiles in _of_class(table, dims) or _WIDE_FORWARD)
    return (spec for spec in kernels if spec.shared_bytes <= gpu.shared_bytes)


def _mma_backward(table: Tiles, variant: Variant, dims: Dims, gpu: Gpu) -> Iterator[CudaSpec]:
    for queries, keys, threads in _of_class(table, dims) or _WIDE_BACKWARD:
        holds_v = _has_registers_for_v(variant, dims, queries, keys, threads)
        single = MmaBackward(
            variant, queries, keys, threads, dims[0], dims[1], holds_v, 1, gpu.capability >= 90
        )
        double = replace(single, stages=2)
        resident = min(gpu.shared_bytes // single.shared_bytes, _RESIDENT_THREADS // threads)
        # A second stage must not cost an SM a block, and the widest heads have no registers to address it.
        has_room = resident * double.shared_bytes <= gpu.shared_bytes and max(dims) < WIDEST_STRIP
        if resident:
            yield double if has_room else single


def _has_registers_for_v(variant: Variant, dims: Dims, queries: int, keys: int, threads: int) -> bool:
    """Whether the backward can keep V in registers, which saves shared memory and a tenth of its reads."""
    if variant.dtype == "float32" or max(dims) > WIDEST_STRIP:
        return False
    width, value_width = map(tile_width, dims)
    accumulators = keys * (width + value_width + 2 * queries) // threads  # dK, dV, S and dP
    keys_per_warp = min(keys // 2, 32)
    v = keys_per_warp * value_width // 64
    return accumulators + v <= (_TILE_REGISTERS if variant.has_bare_scores else _TILE_REGISTERS_WITH_OPTIONS)
