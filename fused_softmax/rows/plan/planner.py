"""Runs a row operation on tensors that have been checked. A repeated call finds all its planning cached."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_softmax.rows.plan import cpu
from fused_softmax.rows.plan import cuda as gpu
from fused_softmax.rows.plan.common import UNFORCED, Forced, Tiling
from fused_softmax.rows.plan.geometry import Geometry, Placement, dense_strides, geometry_of
from fused_softmax.rows.specs import AXES, INPUTS, REDUCTIONS, ROW_TOTALS, Task
from fused_softmax.runtime.launching import bind
from fused_softmax.runtime.pages import LARGE_BYTES, on_huge_pages
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import VECTOR_BYTES, Cpu, Target, cpu_stand_in, target_of

Scalars = tuple[tuple[str, float], ...]
_ELEMENTS_PER_THREAD = 2**15  # on a CPU, waking another thread for less is a loss


class Call(NamedTuple):
    """Everything but the tensors. `dtype` is that of the result."""

    op: str
    dim: int
    dtype: torch.dtype
    scalars: Scalars = ()
    causal: bool = False
    keepdim: bool = False
    forced: Forced = UNFORCED


def execute(call: Call, inputs: dict[str, Tensor]) -> Tensor:
    """The first input is `x`, and specs.py explains the names."""
    tensors = inputs.values()
    return prepare(call, tuple(inputs), *map(describe, tensors))(*tensors)


def describe(x: Tensor) -> tuple[Any, ...]:
    """All that planning depends on: the last four fields of a `Placement`, then where the tensor is."""
    return x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES, x.device, cpu_stand_in.get()


def result_shape(op: str, shape: Sequence[int], dim: int, keepdim: bool = False) -> tuple[int, ...]:
    if op == "cross_entropy":
        return len(ROW_TOTALS), *shape[:dim], *shape[dim + 1 :]
    if op in REDUCTIONS:
        return *shape[:dim], *[1] * (keepdim and len(shape) > 0), *shape[dim + 1 :]
    return tuple(shape)


@dataclass(frozen=True)
class Request:
    """One operation on tensors of known shapes and strides. The last placement is the result's."""

    call: Call
    placements: tuple[Placement, ...]
    target: Target

    @property
    def task(self) -> Task:
        operands = tuple((placement.name, dtype_name(placement.dtype)) for placement in self.placements)
        return Task(self.call.op, operands, tuple(name for name, _ in self.call.scalars), self.call.causal)

    def tiling(self, geometry: Geometry) -> Tiling:
        if isinstance(self.target, Cpu):
            return cpu.choose(self.task, geometry, self.call.forced)
        return gpu.choose(self.task, geometry, self.call.forced, self.target, self.placements)

    def filler(self) -> Callable[..., object]:
        """A function of the inputs and the result."""
        if 0 in self.placements[0].shape:
            return lambda *tensors: tensors[-1].fill_(REDUCTIONS.get(self.call.op) or 0)
        geometry = geometry_of(self.placements, self.call.dim, self.call.causal)
        return self._from_copies if geometry is None else self._launcher(geometry, self.tiling(geometry))

    def _launcher(self, geometry: Geometry, tiling: Tiling) -> Callable[..., None]:
        values, shape = (
            dict(self.call.scalars) | _sizes_and_strides(geometry, tiling),
            self.placements[0].shape,
        )
        if self.call.causal:
            values["diagonal"] = shape[-1] - shape[-2]
        extents = {placement.name: placement.extent for placement in self.placements}
        if tiling.parts == 1:
            return bind(self.target, tiling.kernel, values, extents)

        extents["workspace"] = size = max(tiling.workspace_size(geometry), 1)
        merging = values if self.task.writes_elements else values | {"copies": 1, "threads": 1}
        phases = [bind(self.target, replace(tiling.kernel, phase="merge"), merging, extents)]
        if self.task.state_size:
            phases.insert(0, bind(self.target, replace(tiling.kernel, phase="fold"), values, extents))

        def launch(*tensors: Tensor) -> None:
            workspace = tensors[0].new_empty(size, dtype=torch.float64)
            for phase in phases:
                phase(*tensors, workspace)

        return launch

    def _from_copies(self, *tensors: Tensor) -> None:
        """For strides that need more axes than a kernel has: dense tensors need few."""
        x, out = tensors[0], tensors[-1]
        inputs = {
            placement.name: tensor for placement, tensor in zip(self.placements, tensors[:-1], strict=False)
        }
        if self.call.causal:
            seen = x.new_ones(x.shape[-2:], dtype=torch.uint8).tril(x.shape[-1] - x.shape[-2])
            inputs["mask"] = seen * inputs.get("mask", seen)
        for name, tensor in inputs.items():
            shape = x.shape if name in INPUTS and name != "weight" else tensor.shape
            inputs[name] = tensor.expand(shape).contiguous()
        run = prepare(self.call._replace(causal=False), tuple(inputs), *map(describe, inputs.values()))
        run(*inputs.values(), out=out)


@functools.lru_cache(maxsize=1024)
def prepare(call: Call, names: tuple[str, ...], *described: tuple[Any, ...]) -> Callable[..., Tensor]:
    """A function from the inputs, and optionally a contiguous and aligned `out`, to the result."""
    inputs = [Placement(name, *fields[:4]) for name, fields in zip(names, described, strict=True)]
    result = result_placement(call, inputs[0].shape)
    fill = Request(call, (*inputs, result), target_of(described[0][4])).filler()
    size, dtype = result.shape, call.dtype
    is_large = math.prod(size) * dtype.itemsize >= LARGE_BYTES

    def run(*tensors: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = tensors[0].new_empty(size=size, dtype=dtype)  # by keyword, PyTorch parses the size faster
            out = on_huge_pages(out) if is_large else out
        fill(*tensors, out)
        return out

    return run


def result_placement(call: Call, shape: Sequence[int]) -> Placement:
    name = "totals" if call.op == "cross_entropy" else "result" if call.op in REDUCTIONS else "out"
    shape = result_shape(call.op, shape, call.dim, call.keepdim)
    return Placement(name, call.dtype, shape, dense_strides(shape), 0)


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
        "copies": tiling.copies,
        "threads": min(busy, tiling.blocks(geometry) * tiling.parts),
    }
