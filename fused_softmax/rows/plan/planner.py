"""Makes the plan of a row operation: picks the kernel, and binds its sizes and strides."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.plan import cpu, cuda
from fused_softmax.rows.plan.common import UNFORCED, Forced, Tiling
from fused_softmax.rows.plan.geometry import Geometry, Placement, geometry_of
from fused_softmax.rows.specs import AXES, INPUTS, REDUCTIONS, ROW_TOTALS, CudaRows, Task
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.launching.cuda.loader import ClusterTooLarge
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.pytorch.dispatch import Plan, plan_for
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name
from fused_softmax.runtime.targets import Cpu, Gpu, Target, threads_for

_ELEMENTS_PER_THREAD = 2**15  # on a CPU, waking another thread for less is a loss


def result_shape(op: str, shape: Sequence[int], dim: int, keepdim: bool = False) -> tuple[int, ...]:
    if op in ROW_TOTALS:
        return len(ROW_TOTALS[op]), *shape[:dim], *shape[dim + 1 :]
    if op in REDUCTIONS:
        return *shape[:dim], *[1] * (keepdim and len(shape) > 0), *shape[dim + 1 :]
    return tuple(shape)


class RowCall:
    """One operation on meta tensors, of which the first is `x`. `dtype` is that of the result."""

    def __init__(
        self,
        target: Target,
        tensors: Tensors,
        op: str,
        dim: int,
        dtype: torch.dtype,
        keepdim: bool = False,
        causal: bool = False,
        forced: Forced = UNFORCED,
        **scalars: float,
    ) -> None:
        # An option that changes nothing is left out, so that its kernel has no code for it.
        idle = {"scale": 1, "smoothing": 0, "softcap": 0, "z_loss": 0}
        idle |= {} if op in ("var", "std") else {"correction": 1}
        self.scalars = {name: value for name, value in scalars.items() if value != idle.get(name)}
        self.target, self.forced, self.shape = target, forced, tensors["x"].shape
        self.result_name = "totals" if op in ROW_TOTALS else "result" if op in REDUCTIONS else "out"
        self.result = meta(result_shape(op, self.shape, dim, keepdim), dtype)
        self.placements = [
            Placement(name, torch.uint8 if name == "mask" else x.dtype, x.shape, x.stride(), x.data_ptr())
            for name, x in (tensors | {self.result_name: self.result}).items()
        ]
        operands = tuple((placement.name, dtype_name(placement.dtype)) for placement in self.placements)
        self.task = Task(op, operands, tuple(self.scalars), causal)
        self.geometry = geometry_of(self.placements, dim, causal)

    def tiling(self, geometry: Geometry) -> tuple[Tiling, dict[str, int]]:
        """Also what else the launches take. This is where the CPU and CUDA part ways."""
        if not isinstance(self.target, Cpu):
            return cuda.choose(self.task, geometry, self.forced, self.target, self.placements), {}
        tiling = cpu.choose(self.task, geometry, self.forced)
        busy = max(geometry.all_rows * geometry.cols // _ELEMENTS_PER_THREAD, 1)
        return tiling, {"threads": threads_for(min(busy, tiling.blocks(geometry) * tiling.parts))}

    def launcher(self, geometry: Geometry) -> Launch:
        tiling, threads = self.tiling(geometry)
        fixed: dict[str, Any] = self.scalars | threads | _sizes_and_strides(geometry, tiling)
        for each in self.placements:  # a kernel sees each tensor as flat
            fixed[each.name] = meta([each.extent], each.dtype)
        if self.task.causal:
            fixed["diagonal"] = self.shape[-1] - self.shape[-2]
        if tiling.parts == 1:
            launch = binding.bind_all(self.target, tiling.kernel, fixed)
            has_clusters = isinstance(tiling.kernel, CudaRows) and tiling.kernel.cluster > 1
            return self._with_smaller_clusters(launch, geometry) if has_clusters else launch

        workspace = fixed["workspace"] = meta([max(tiling.workspace_size(geometry), 1)], torch.float64)
        merging = fixed if self.task.writes_elements else fixed | dict.fromkeys(("copies", *threads), 1)
        phases: Any = [("fold", fixed)] * bool(self.task.state_size) + [("merge", merging)]
        launches = [binding.bind_all(self.target, replace(tiling.kernel, phase=p), own) for p, own in phases]
        new_workspace = allocator(workspace.shape, workspace.dtype)

        def launch_both(tensors: Tensors) -> None:
            tensors["workspace"] = new_workspace(tensors["x"])
            for launch in launches:
                launch(tensors)

        return launch_both

    def _with_smaller_clusters(self, launch: Launch, geometry: Geometry) -> Launch:
        """`launch`, or in a context that has no room for its clusters, a launch planned for that room."""

        @functools.cache
        def replanned(largest: int) -> Launch:
            assert isinstance(self.target, Gpu)
            call = copy.copy(self)
            call.target = replace(self.target, cluster=max(largest, 1))
            return call.launcher(geometry)

        def launch_what_fits(tensors: Tensors) -> None:
            try:
                launch(tensors)
            except ClusterTooLarge as error:
                replanned(error.largest)(tensors)

        return launch_what_fits


def plan_rows(target: Target, tensors: Tensors, **options: Any) -> Plan:
    """The plan also takes a contiguous and aligned `out` for the result."""
    call = RowCall(target, tensors, **options)
    name, new_result = call.result_name, allocator(call.result.shape, call.result.dtype)
    if 0 in call.shape:
        return lambda tensors, out=None: new_result(tensors["x"]).fill_(REDUCTIONS.get(call.task.op) or 0)
    if call.geometry is None:
        return lambda tensors, out=None: _on_dense_copies(tensors, out, options)
    launch, has_mask = call.launcher(call.geometry), "mask" in tensors

    def run(tensors: Tensors, out: Tensor | None = None) -> Tensor:
        out = tensors[name] = new_result(tensors["x"]) if out is None else out
        if has_mask:
            tensors["mask"] = tensors["mask"].view(torch.uint8)
        launch(tensors)
        return out

    return run


def run_rows(tensors: Tensors, out: Tensor | None = None, **options: Any) -> Tensor:
    """For a plan that learns a row operation's shapes only as it runs."""
    return plan_for(plan_rows, tensors, **options)(tensors, out)


def _on_dense_copies(tensors: Tensors, out: Tensor | None, options: dict[str, Any]) -> Tensor:
    """For strides that need more axes than a kernel has: dense tensors need few."""
    x = tensors["x"]
    if options.get("causal"):
        seen = x.new_ones(x.shape[-2:], dtype=torch.bool).tril(x.shape[-1] - x.shape[-2])
        tensors = tensors | {"mask": seen & tensors.get("mask", seen)}
    copies = {
        name: (tensor.expand(x.shape) if name in INPUTS and name != "weight" else tensor).contiguous()
        for name, tensor in tensors.items()
    }
    return run_rows(copies, out, **options | {"causal": False})


def _sizes_and_strides(geometry: Geometry, tiling: Tiling) -> dict[str, int]:
    return {
        **{name: getattr(geometry, name) for name in ("outers", "inners", "rows", "cols")},
        **{name: getattr(tiling, name) for name in ("parts", "part_cols", "copies")},
        **{"tile_rows": tiling.rows, "tile_cols": tiling.cols},
        **{
            f"{name}_{axis}": step
            for name, steps in geometry.strides.items()
            for axis, step in zip(AXES, steps, strict=True)
        },
    }
