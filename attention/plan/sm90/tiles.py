"""The tiles of Hopper's kernels: the candidates that fit its shared memory, the default first."""

from typing import TypeVar

from attention.kernels.gpu.specs import WIDEST_STRIP, CudaSpec
from attention.kernels.sm90.specs import HopperBackward, HopperDecode, HopperForward, HopperSpec
from attention.options import BLOCK_LISTS
from attention.plan.gpu.tiles import Candidates, KernelCase, TileTable, by_name, tiles_for
from attention.plan.protocols import Program
from attention.problem import LARGEST_TILE
from fused_softmax.runtime.targets import Gpu

AnyHopper = TypeVar("AnyHopper", bound=HopperSpec)
Stages = list[tuple[int, int]]  # of the inner loop's tiles and of the outer loop's, in order of preference

_FAMILY = "hand-scheduled"

# Bare scores leave registers for larger tiles, and register-heavy ones need smaller tiles.
_FORWARD: TileTable = {
    128: [(128, 128, 256), (128, 176, 256)],
    192: [(128, 128, 256), (128, 96, 256), (128, 64, 256)],
    256: [(128, 80, 256), (128, 64, 256)],
}
_FORWARD_BARE: TileTable = {64: [(192, 128, 384), (128, 128, 256)], **_FORWARD}
_FORWARD_HEAVY: TileTable = {**_FORWARD, 256: [(128, 64, 256)]}
_BACKWARD: TileTable = {128: [(64, 128, 256)], 256: [(64, 64, 256)]}
_BACKWARD_BARE: TileTable = {64: [(128, 128, 256), (64, 128, 256)], **_BACKWARD}
_BACKWARD_HEAVY: TileTable = {256: [(64, 64, 256)]}
_DECODE: TileTable = {128: [(64, 128, 128), (64, 64, 128)], 256: [(64, 64, 128)]}
_WIDE = [(64, 64, 256), (64, 32, 256)]

_STAGES: Stages = [(2, 2), (2, 1)]
_DECODE_STAGES: Stages = [(4, 2), (4, 1), (3, 2), (3, 1)]
_FLOAT8_STAGES: Stages = [*_DECODE_STAGES, *_STAGES]
_WIDE_STAGES: Stages = [(3, 1), (2, 1), (1, 1)]


def forward_candidates(gpu: Gpu, case: KernelCase) -> dict[str, HopperForward]:
    if case.variant.is_register_heavy:
        table = _FORWARD_HEAVY
    elif case.variant.has_bare_scores:
        table = _FORWARD_BARE
    else:
        table = _FORWARD
    return _fitting(HopperForward, table, _STAGES, gpu, case)


def decode_candidates(gpu: Gpu, case: KernelCase) -> dict[str, HopperDecode]:
    return _fitting(HopperDecode, _DECODE, _DECODE_STAGES, gpu, case)


def backward_candidates(gpu: Gpu, case: KernelCase) -> dict[str, HopperBackward]:
    if case.variant.is_register_heavy and case.variant.grad_needs_scores:
        table = _BACKWARD_HEAVY
    elif case.variant.has_bare_scores:
        table = _BACKWARD_BARE
    else:
        table = _BACKWARD
    return _fitting(HopperBackward, table, _STAGES, gpu, case)


CANDIDATES: dict[Program, Candidates[CudaSpec]] = {
    Program.FORWARD: forward_candidates,
    Program.DECODE: decode_candidates,
    Program.BACKWARD: backward_candidates,
}


def _fitting(
    kind: type[AnyHopper], table: TileTable, stages: Stages, gpu: Gpu, case: KernelCase
) -> dict[str, AnyHopper]:
    """Returns a kernel per tile, with the first `stages` that fit. Wide and 8-bit heads have their own."""
    if max(case.dims) > WIDEST_STRIP:
        stages = _WIDE_STAGES
    elif case.variant.float8:
        stages = _FLOAT8_STAGES
    has_block_mask = case.variant.has(BLOCK_LISTS)
    specs = []
    for queries, keys, threads in tiles_for(case.dims, table, _WIDE):
        if has_block_mask and LARGEST_TILE % keys:
            continue
        for counts in stages:
            spec = kind(case.variant, queries, keys, threads, *case.dims, *counts)
            if spec.shared_bytes <= gpu.shared_bytes:
                specs.append(spec)
                break
    return by_name(_FAMILY, specs)
