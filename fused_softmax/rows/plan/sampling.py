"""The plan of `sample`, whose tiles serve any operation that searches a row.

Its kernel decides as it runs how often to read a row, so no row is split. Loads are not vectors, whose
alignment would make the order of a row's sums depend on its place in the batch, and the kernel on the width.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.sampling import CONTROLS, NO_TOKEN, SAMPLE_OR_NO_TOKEN
from fused_softmax.rows.plan.backend import Backend
from fused_softmax.rows.plan.cpu import CpuBackend
from fused_softmax.rows.plan.cuda import CudaBackend
from fused_softmax.rows.plan.planner import RowPlan, plan_rows
from fused_softmax.rows.plan.problem import Problem, RowCall
from fused_softmax.rows.plan.tiling import Strategy, Tiling
from fused_softmax.rows.specs import CpuRows, CudaRows, EndTest, Layout, Phase, TileShape
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Cpu, Target

# A round skips the tiles that have nothing in its bracket, so they are narrow. Narrower ones would spend
# their time on sums across lanes.
_CPU_TILE_COLS = 1024
_WARP_TILE = TileShape(rows=1, cols=128, threads=32, lanes=32)
_BLOCK_TILES = {  # by the accumulator, as float64 would spill in the wider tile
    "float32": TileShape(rows=1, cols=8192, threads=512, lanes=512),
    "float64": TileShape(rows=1, cols=1024, threads=256, lanes=256),
}
_MAX_WARP_COLS = 1024  # under any language model's vocabulary, so that all of those share a kernel


class _CpuSampling(CpuBackend):
    def tiling(self, problem: Problem) -> Tiling[CpuRows]:
        kernel = CpuRows(
            problem.task,
            across=False,
            streams=True,
            phase=Phase.WHOLE,
            capacity=_CPU_TILE_COLS,
            lanes=self.cpu.lanes,
        )
        return Tiling(Strategy.THREAD, kernel, rows=1, cols=_CPU_TILE_COLS)


@dataclass(frozen=True)
class _CudaSampling(CudaBackend):
    max_warp_cols: int

    def tiling(self, problem: Problem) -> Tiling[CudaRows]:
        is_short = problem.geometry.cols <= self.max_warp_cols
        tile = _WARP_TILE if is_short else _BLOCK_TILES[problem.task.accumulator]
        kernel = CudaRows(
            task=problem.task,
            across=False,
            streams=True,
            phase=Phase.WHOLE,
            tile=tile,
            layout=Layout.COALESCED,
            vector=1,
            aligned=(),
            bounds=EndTest.EVERY_TILE,
        )
        return Tiling(Strategy.WARP if is_short else Strategy.BLOCK, kernel, tile.rows, tile.cols)


def searching_backend(target: Target, max_warp_cols: int) -> Backend[Any]:
    """Returns the back end for an operation that runs a `Selection`. On a GPU, short rows get a warp each."""
    return _CpuSampling(target) if isinstance(target, Cpu) else _CudaSampling(target, max_warp_cols)


def plan_sampling(target: Target, tensors: Tensors, call: RowCall) -> RowPlan:
    """Returns the plan of a call of `SAMPLE`, for tensors like these meta tensors."""
    backend = searching_backend(target, _MAX_WARP_COLS)
    if not target.checks_values:
        return plan_rows(target, tensors, call, backend)
    return _CheckingPlan(plan_rows(target, tensors, call._replace(operation=SAMPLE_OR_NO_TOKEN), backend))


@dataclass(frozen=True, slots=True)
class _CheckingPlan:
    """Raises for a bad number in a tensor, and for a row that has no distribution."""

    plan: RowPlan

    def __call__(self, tensors: Tensors, out: Tensor | None = None) -> Tensor:
        x = tensors[X.name]
        # Zeros pass the check where a stand-in target launches nothing, as in compiling ahead of time.
        tokens = x.new_zeros(x.shape[:-1], dtype=torch.int64)
        if x.numel() == 0:
            return tokens
        for control in CONTROLS:
            if control.per_row.name in tensors:
                for extreme in tensors[control.per_row.name].aminmax():
                    control.number.checked(extreme.item())
        tokens = self.plan(tensors, tokens)
        if tokens.min().item() == NO_TOKEN:
            row = (tokens == NO_TOKEN).nonzero()[0].tolist()
            raise ValueError(
                f"logits{row or ''} has a NaN or +inf, or only -inf, so no token can be drawn: "
                "give every row a finite maximum"
            )
        return tokens
