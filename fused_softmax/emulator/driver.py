"""Checks launches and tensor maps against the limits that the CUDA driver documents."""

import math
import struct

from fused_softmax.emulator.errors import EmulationError
from fused_softmax.emulator.ptx import MAX_THREADS, PtxKernel
from fused_softmax.runtime.launching.cuda.host import Geometry, TensorMap
from fused_softmax.runtime.targets import Gpu

ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
_SWIZZLE_BYTES = (16, 32, 64, 128)  # by CUtensorMapSwizzle; 16 is no swizzle
_MAX_RANK = 5
_TENSOR_MAP_BYTES = 128


def check_launch(gpu: Gpu, kernel: PtxKernel, geometry: Geometry) -> None:
    """Raises `EmulationError` if the driver would reject the launch."""
    grid = geometry.grid
    block = geometry.block
    if geometry.cluster != geometry.cluster_dims[0]:
        raise EmulationError("unsupported: a cluster along y or z")
    shared = kernel.shared_bytes(geometry.dynamic_shared_bytes)
    threads = min(kernel.max_threads, MAX_THREADS)
    block_fits = math.prod(block) <= threads and block[2] <= 64
    _require(
        f"the launch of {kernel.name} with grid {grid}, block {block} and {shared} shared bytes",
        {
            "every dimension must be at least 1": min(grid + block) >= 1,
            "a grid is at most (2^31 - 1, 65535, 65535)": grid[0] < 2**31 and max(grid[1:]) <= 65535,
            f"a block has at most {threads} threads, 64 along z": block_fits,
            f"{gpu.arch} gives a block at most {gpu.shared_bytes} shared bytes": shared <= gpu.shared_bytes,
            f"a cluster of {gpu.arch} has at most {gpu.cluster} blocks": geometry.cluster <= gpu.cluster,
            "the grid must be whole clusters": grid[0] % geometry.cluster == 0,
            "static shared memory is at most 48 KiB": kernel.static_shared_bytes <= 48 * 1024,
        },
    )


def encode_tensor_map(described: TensorMap, base: int) -> bytes:
    """Emulates cuTensorMapEncodeTiled, for a tensor at the address `base`."""
    dtype, _, extents, strides, box, steps, (interleave, swizzle, _, nan_fill) = described
    rank = len(extents)
    element = ELEMENT_BYTES[dtype]
    line = _SWIZZLE_BYTES[swizzle]
    inner = box[0] * element  # like the two above, in bytes
    _require(
        f"the tensor map with extents {extents}, byte strides {strides} and box {box}",
        {
            "the rank is 1 to 5": 1 <= rank <= _MAX_RANK,
            "the address must be a multiple of 16": base % 16 == 0,
            "extents are 1 to 2^32": all(1 <= extent <= 2**32 for extent in extents),
            "the innermost dimension must be contiguous": strides[0] == element,
            "strides must be multiples of 16 below 2^40": all(
                s % 16 == 0 and 0 <= s < 2**40 for s in strides[1:]
            ),
            "box sides are 1 to 256": all(1 <= side <= 256 for side in box),
            "a box row must be a multiple of 16 bytes": inner % 16 == 0,
            "a box row must fit the swizzle": not swizzle or inner <= line,
        },
    )
    if interleave or nan_fill or set(steps) != {1} or (swizzle and inner < line):
        raise EmulationError(
            "unsupported: a tensor map with interleave, NaN fill, steps or a partial swizzle"
        )
    unused = [0] * (_MAX_RANK - rank)
    axes = [*extents, *unused, *strides, *unused, *box, *unused]
    fields = struct.pack("11Q5H4B", base, *axes, rank, element, line, dtype)  # TensorMap in copies.h
    return fields.ljust(_TENSOR_MAP_BYTES, b"\0")


def _require(subject: str, rules: dict[str, bool]) -> None:
    broken = [rule for rule, holds in rules.items() if not holds]
    if broken:
        raise EmulationError(f"the driver would reject {subject}: {'; '.join(broken)}")
