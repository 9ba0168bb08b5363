"""Chooses a row kernel and its tile from shapes alone, and fits tensors to it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fused_softmax.checks import check_dim, check_dtype, check_tensor
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.runtime.targets import VECTOR_BYTES, Cpu, Target, is_aligned, run, target_of, threads_for
from fused_softmax.specs import CpuSoftmax, CudaSoftmax

OPS = ("softmax", "log_softmax")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LAYOUTS = ("coalesced", "contiguous", "split_rows")

_CPU_CHUNK = 2**17  # holds a vocabulary, and fits the L2 cache
_CPU_TASK = 2**15  # elements that a thread takes at a time

# A tile's columns -> (the threads that share a row, the threads of a block). A thread holds at most 64
# elements. A row takes the narrowest tile that it fits.
_GPU_TILES = {
    8: (1, 128),
    32: (4, 128),
    128: (8, 128),
    256: (16, 128),
    512: (32, 128),
    1024: (32, 128),
    2048: (64, 128),
    4096: (128, 128),
    8192: (256, 256),
    16384: (512, 512),
    32768: (512, 512),
}
_GPU_STREAMED_TILE = 16384


@dataclass(frozen=True, repr=False)
class Plan:
    """What would run for one operation, shape, dtype and device. `plan` makes it."""

    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int
    _out_dtype: torch.dtype
    _target: Target
    _spec: CpuSoftmax | CudaSoftmax

    @property
    def layout(self) -> str | None:
        """How GPU threads share the tile. A CPU has no layouts."""
        return self._spec.layout if isinstance(self._spec, CudaSoftmax) else None

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns that are on chip at a time. A wider row is read twice."""
        spec = self._spec
        return (spec.rows, spec.cols) if isinstance(spec, CudaSoftmax) else (1, spec.chunk)

    def __repr__(self) -> str:
        return f"<{self.op} of {self.shape} {self.dtype} on {self._target}: tile {self.tile}, {self.layout}>"

    def run(self, x: torch.Tensor) -> torch.Tensor:
        """Runs the plan directly. Autograd and `torch.compile` do not see it."""
        check_tensor("x", x)
        target = target_of(x.device)
        if (x.shape, x.dtype, target) != (self.shape, self.dtype, self._target):
            raise ValueError(
                f"x is {tuple(x.shape)} {x.dtype} on {target}: make a new plan in place of {self}"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("x requires a gradient, which a plan does not record: pass x.detach()")
        return self._execute(x.resolve_neg())

    def _execute(self, x: torch.Tensor) -> torch.Tensor:
        if self.dim < x.dim() - 1:
            along_last = replace(self, dim=x.dim() - 1)._execute(x.movedim(self.dim, -1))
            return along_last.movedim(-1, self.dim).contiguous()
        out = x.new_empty(x.shape, dtype=self._out_dtype)
        if out.numel():
            cols = x.shape[-1] if x.dim() else 1
            self._launch(_with_adjacent_columns(x.reshape(-1, cols)), out.view(-1, cols))
        return out

    def _launch(self, x: torch.Tensor, out: torch.Tensor) -> None:
        spec, arguments = self._spec, {"x": x, "out": out}
        if isinstance(spec, CpuSoftmax):
            rows_per_task = max(_CPU_TASK // x.shape[1], 1)
            threads = threads_for(-(-x.shape[0] // rows_per_task))
            run(self._target, spec, {**arguments, "rows_per_task": rows_per_task, "threads": threads})
        else:
            run(self._target, spec if is_aligned(x) else replace(spec, vector=1), arguments)


def plan(
    op: str,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    dim: int = -1,
    layout: str | None = None,
) -> Plan:
    """What `op`, "softmax" or "log_softmax", would run. It compiles nothing.

    `layout` forces "coalesced", "contiguous" or "split_rows" on a GPU kernel.
    """
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, not {op!r}")
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"shape must be a sequence of sizes, such as x.shape, not {shape!r}")
    check_dtype("dtype", dtype, DTYPES)
    target = target_of(torch.device(device))
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if layout is not None and isinstance(target, Cpu):
        raise ValueError(
            "layout applies to GPU kernels: leave it out, or plan for 'cuda' or inside emulate()"
        )
    return _choose(op, tuple(shape), dtype, check_dim(dim, len(shape)), dtype, target, layout or LAYOUTS[0])


def execute(op: str, x: torch.Tensor, dim: int, out_dtype: torch.dtype) -> torch.Tensor:
    """Runs the default plan on arguments that have been checked."""
    return _choose(op, x.shape, x.dtype, dim, out_dtype, target_of(x.device), LAYOUTS[0])._execute(x)


@functools.lru_cache(maxsize=1024)
def _choose(
    op: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    dim: int,
    out_dtype: torch.dtype,
    target: Target,
    layout: str,
) -> Plan:
    kind = (dtype_name(dtype), dtype_name(out_dtype), op == "log_softmax")
    if isinstance(target, Cpu):
        return Plan(op, tuple(shape), dtype, dim, out_dtype, target, CpuSoftmax(*kind, _CPU_CHUNK))
    width = shape[dim] if shape else 1
    cols = next((cols for cols in _GPU_TILES if width <= cols), _GPU_STREAMED_TILE)
    per_row, threads = _GPU_TILES[cols]
    rows = threads // per_row * (2 if layout == "split_rows" else 1)
    vector = VECTOR_BYTES // dtype.itemsize
    spec = CudaSoftmax(*kind, layout, rows, cols, threads, 1 if width % vector else vector, width > cols)
    return Plan(op, tuple(shape), dtype, dim, out_dtype, target, spec)


def _with_adjacent_columns(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)
