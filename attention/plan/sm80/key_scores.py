"""The mma.sync kernel for the scores of `select_keys`, and its tiles."""

from typing import NamedTuple

from attention.calls import KeySelection
from attention.kernels.gpu.specs import tile_width
from attention.kernels.sm80.specs import MmaKeyScores
from attention.plan.gpu.platform import GpuPlatform, head_access
from attention.plan.launches import bind_groups
from attention.plan.protocols import KeyScorer
from attention.plan.workload import Workload

_MAX_ROWS_PER_TASK = 64  # enough to repay loading the keys. A block must have a thread for each
_SCRATCH_FLOATS = 2**24  # 64 MiB, which at 32k keys give each SM of any GPU a few rows to choose from
_MAX_KEY_REGISTERS = 64  # that a thread can spare for K


class _Tiles(NamedTuple):
    keys: int
    columns: int
    threads: int


# The best first. The last fits every GPU, with the widest heads in float32.
_TILES = (_Tiles(128, 64, 128), _Tiles(64, 64, 128), _Tiles(64, 32, 128), _Tiles(32, 16, 64))


def key_scorer(platform: GpuPlatform, work: Workload, call: KeySelection) -> KeyScorer:
    gpu = platform.target
    dim, _ = platform.padded_dims(work)
    specs = (
        MmaKeyScores(work.variant, call.has_key_scales, **tiles._asdict(), heads=work.heads, dim=dim)
        for tiles in _TILES
    )
    spec = next(spec for spec in specs if spec.shared_bytes <= gpu.shared_bytes and _fits_registers(spec))
    return KeyScorer(
        bind=lambda grid: bind_groups(gpu, spec, grid, **call.scalars),
        access=head_access(work),
        keys_per_task=spec.keys,
        max_rows_per_task=_MAX_ROWS_PER_TASK,
        workers=gpu.processors,
        scratch_floats=_SCRATCH_FLOATS,
    )


def _fits_registers(spec: MmaKeyScores) -> bool:
    registers = spec.keys * tile_width(spec.dim) // 2 // spec.threads  # two elements share one
    return not spec.holds_k or registers <= _MAX_KEY_REGISTERS
