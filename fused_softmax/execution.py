"""Runs a row operation on tensors that have been checked. All planning for a repeated call is cached."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fused_softmax.geometry import Geometry, Placement, geometry_of
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import VECTOR_BYTES, Cpu, Target, bind, target_of
from fused_softmax.specs import AXES, INPUTS, Task
from fused_softmax.tiling import cpu, gpu
from fused_softmax.tiling.common import Forced, Tiling

Scalars = tuple[tuple[str, float], ...]
_UNFORCED = Forced()
_ELEMENTS_PER_THREAD = 2**15  # on a CPU, waking another thread for less is a loss


def execute(
    op: str,
    dim: int,
    tensors: dict[str, Tensor],
    scalars: Scalars = (),
    causal: bool = False,
    forced: Forced | None = None,
) -> None:
    """`tensors` has the outputs too, and first `x`, which is not empty. specs.py explains the names."""
    placements = [
        (name, t.dtype, t.shape, t.stride(), t.data_ptr() % VECTOR_BYTES) for name, t in tensors.items()
    ]
    launch = _prepare(op, dim, scalars, causal, forced, target_of(tensors["x"].device), *placements)
    if launch:
        launch(tensors)
    else:
        execute(op, dim, _dense(tensors, dim, causal), scalars, False, forced)


def task_of(op: str, placements: Sequence[Placement], scalars: Scalars = (), causal: bool = False) -> Task:
    operands = tuple((placement.name, dtype_name(placement.dtype)) for placement in placements)
    return Task(op, operands, tuple(name for name, _ in scalars), causal)


def tiling_for(
    task: Task, geometry: Geometry, forced: Forced, target: Target, placements: Sequence[Placement]
) -> Tiling:
    if isinstance(target, Cpu):
        return cpu.choose(task, geometry, forced)
    return gpu.choose(task, geometry, forced, target, placements)


@functools.lru_cache(maxsize=1024)
def _prepare(
    op: str, dim: int, scalars: Scalars, causal: bool, forced: Forced | None, target: Target, *tensors: tuple
) -> Callable[[dict[str, Tensor]], None] | None:
    placements = [Placement(*fields) for fields in tensors]
    geometry = geometry_of(placements, dim, causal)
    if geometry is None:
        return None
    task = task_of(op, placements, scalars, causal)
    tiling = tiling_for(task, geometry, forced or _UNFORCED, target, placements)
    values = dict(scalars) | _sizes_and_strides(geometry, tiling)
    if causal:
        values["diagonal"] = placements[0].shape[-1] - placements[0].shape[-2]
    extents = {placement.name: geometry.extent(placement.name) for placement in placements}
    if tiling.parts == 1:
        return bind(target, tiling.kernel, values, extents)

    extents["workspace"] = size = max(tiling.workspace_size(geometry), 1)
    phases = [bind(target, replace(tiling.kernel, phase="fold"), values, extents)] if task.state_size else []
    merging = values if task.writes_elements else values | {"copies": 1, "threads": 1}
    phases.append(bind(target, replace(tiling.kernel, phase="merge"), merging, extents))

    def launch(tensors: dict[str, Tensor]) -> None:
        tensors = {**tensors, "workspace": tensors["x"].new_empty(size, dtype=torch.float64)}
        for phase in phases:
            phase(tensors)

    return launch


def _sizes_and_strides(geometry: Geometry, tiling: Tiling) -> dict[str, float]:
    busy = max(geometry.all_rows * geometry.cols // _ELEMENTS_PER_THREAD, 1)
    return {
        **{name: getattr(geometry, name) for name in ("outers", "inners", "rows", "cols")},
        **{
            f"{name}_{axis}": step
            for name, steps in geometry.strides.items()
            for axis, step in zip(AXES, steps, strict=True)
        },
        "tile_rows": tiling.rows,
        "tile_cols": tiling.cols,
        "parts": tiling.parts,
        "part_cols": tiling.part_cols,
        "copies": tiling.parts,
        "threads": min(busy, tiling.blocks(geometry) * tiling.parts),
    }


def _dense(tensors: Mapping[str, Tensor], dim: int, causal: bool) -> dict[str, Tensor]:
    """Copies of the inputs whose strides need few axes, as those of the outputs do."""
    x, dense = tensors["x"], dict(tensors)
    if causal:
        seen = x.new_ones(x.shape[-2:], dtype=torch.bool).tril(x.shape[-1] - x.shape[-2])
        dense["mask"] = seen & dense.get("mask", seen)
    for name, tensor in dense.items():
        dense[name] = (tensor.expand(x.shape) if name in INPUTS and name != "weight" else tensor).contiguous()
    return dense
