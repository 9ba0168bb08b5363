"""Plans: what would run, told without compiling anything, and a way to run exactly that."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from fused_softmax.checks import FLOATS, check_choice, check_dim, check_dtype, check_tensor
from fused_softmax.rows.api.functional import SCANS, check_reducible, reduced_dtype
from fused_softmax.rows.api.loss_checks import check_target
from fused_softmax.rows.plan.common import LAYOUTS, STRATEGIES, Forced, Tiling
from fused_softmax.rows.plan.geometry import Placement
from fused_softmax.rows.plan.losses import plan_cross_entropy
from fused_softmax.rows.plan.planner import RowCall, plan_rows, result_shape
from fused_softmax.rows.specs import REDUCTIONS, CpuRows, CudaRows
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.pytorch.dispatch import plan_for
from fused_softmax.runtime.targets import VECTOR_BYTES, Target, target_of

_OPS = ("softmax", "log_softmax", "cross_entropy", *REDUCTIONS, *(f"cum{op}" for op in SCANS))


@dataclass(frozen=True, repr=False)
class Plan:
    """The kernel that a row operation runs for one shape, dtype and device. `plan` makes it.

    Attributes:
        op: The operation's name.
        shape: The input's sizes.
        dtype: The input's dtype.
        dim: The dimension along which rows lie, counted from the front.
        workspace_bytes: The memory that the "split" strategy allocates for its partial results; otherwise 0.

    Members:
        strategy, layout, tile, vectors, bounds, accumulator, bit_stable, check, run

    Example:
        >>> import fused_softmax
        >>> plan = fused_softmax.plan("sum", (1000, 64), dim=0)
        >>> plan.vectors, plan.accumulator, plan.workspace_bytes
        ('across', torch.float64, 0)
        >>> plan = fused_softmax.plan("softmax", (64, 1000))
        >>> plan.strategy, plan.layout, plan.tile[0], plan.bounds, plan.bit_stable
        ('thread', None, 1, 'branched', True)
    """

    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int
    workspace_bytes: int
    _target: Target
    _forced: Forced
    _tiling: Tiling

    @property
    def strategy(self) -> str:
        """What reduces a row: a "thread", a "warp", a "block", or several of them in a "split"."""
        return self._tiling.strategy

    @property
    def layout(self) -> str | None:
        """Which GPU thread holds which element: "coalesced", "contiguous" or "split_rows". None on a CPU."""
        return self._spec.layout if isinstance(self._spec, CudaRows) else None

    @property
    def tile(self) -> tuple[int, int]:
        """The (rows, columns) that are in registers, or in the CPU's cache, at a time."""
        row_by_row = isinstance(self._spec, CpuRows) and not self._spec.across
        blocks = self._spec.cluster if isinstance(self._spec, CudaRows) else 1
        return 1 if row_by_row else self._tiling.rows, self._tiling.cols * blocks

    @property
    def vectors(self) -> str:
        """Whether a vector holds adjacent columns of one row ("along") or adjacent rows ("across")."""
        return "across" if self._spec.across else "along"

    @property
    def bounds(self) -> str:
        """Which tiles test for the row's end: "none", all ("masked"), or the last ("branched")."""
        return self._spec.bounds if isinstance(self._spec, CudaRows) else "branched"

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype of the kernel's arithmetic: `torch.float32` or `torch.float64`."""
        return getattr(torch, self._spec.task.accumulator)

    @property
    def bit_stable(self) -> bool:
        """Whether every run gives the same bits. Each strategy combines in a fixed order, without atomics."""
        return True

    @property
    def _spec(self) -> CpuRows | CudaRows:
        return self._tiling.kernel

    def __repr__(self) -> str:
        how = f"{self.strategy}, tile {self.tile}, vectors {self.vectors}, layout {self.layout}"
        return f"<{self.op} over dim {self.dim} of {self.shape} {self.dtype} on {self._target}: {how}>"

    def check(self, x: Tensor, out: Tensor | None = None, *, target: Tensor | None = None) -> None:
        """Raises if `run` would refuse these arguments, and runs nothing.

        Args:
            x: The input, with the plan's shape, dtype and device.
            out: A contiguous tensor for the result, which shares no memory with `x`.
            target: The class indices of "cross_entropy". No other operation takes them.

        Raises:
            TypeError: An argument is not a tensor, or `target` is missing or has no use.
            ValueError: A tensor does not match the plan or requires a gradient, or `out` is not contiguous or
                overlaps `x`.

        Example:
            >>> import torch
            >>> import fused_softmax
            >>> plan = fused_softmax.plan("softmax", (2, 3))
            >>> x = torch.zeros(2, 3)
            >>> plan.check(x, out=x)
            Traceback (most recent call last):
            ValueError: out shares memory with x: give it its own
        """
        self._check_matches("x", x, self.shape, self.dtype, f"make a new plan in place of {self}")
        if (target is None) == (self.op == "cross_entropy"):
            raise TypeError("target goes with a plan for cross_entropy: pass it there, and only there")
        if target is not None:
            check_target(target, x)
        if out is None:
            return
        shape = () if target is not None else result_shape(self.op, self.shape, self.dim)
        dtype = reduced_dtype(self.op, self.dtype)
        self._check_matches("out", out, shape, dtype, f"make it {shape} {dtype} on {self._target}")
        if out.device != x.device or not out.is_contiguous() or out.is_neg():
            raise ValueError(f"out must be a plain contiguous tensor on {x.device}: make it with torch.empty")
        if _overlap(out, x):
            raise ValueError("out shares memory with x: give it its own")

    def run(self, x: Tensor, out: Tensor | None = None, *, target: Tensor | None = None) -> Tensor:
        """Runs the operation with its default options. Autograd and `torch.compile` do not see it.

        Args:
            x: The input, with the plan's shape, dtype and device.
            out: A contiguous tensor for the result, which shares no memory with `x`.
            target: The class indices of "cross_entropy". No other operation takes them.

        Returns:
            The result, which is `out` if that is given. For "cross_entropy" it is the mean loss.

        Raises:
            TypeError: As `check` does.
            ValueError: As `check` does.

        Example:
            >>> import torch
            >>> import fused_softmax
            >>> fused_softmax.plan("softmax", (1, 4)).run(torch.zeros(1, 4))
            tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
        """
        self.check(x, out, target=target)
        tensors = {"x": x.resolve_neg()}
        options = dict(dim=self.dim, dtype=reduced_dtype(self.op, self.dtype), forced=self._forced)
        if target is not None:
            tensors["target"] = target.long()
            result = plan_for(plan_cross_entropy, tensors, **options, ignore_index=-100, reduction="mean")(
                tensors
            )[0]
        else:
            run = plan_for(plan_rows, tensors, **options, op=self.op, correction=1)
            result = run(tensors, out if out is not None and out.data_ptr() % VECTOR_BYTES == 0 else None)
        if out is None:
            return result
        torch.autograd.graph.increment_version(out)
        return out if result is out else out.copy_(result)

    def _check_matches(
        self, name: str, value: Tensor, shape: tuple[int, ...], dtype: torch.dtype, remedy: str
    ) -> None:
        check_tensor(name, value)
        target = target_of(value.device)
        if (value.shape, value.dtype, target) != (shape, dtype, self._target):
            raise ValueError(f"{name} is {tuple(value.shape)} {value.dtype} on {target}: {remedy}")
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which a plan does not record: pass {name}.detach()"
            )


def plan(
    op: str,
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    dim: int = -1,
    layout: str | None = None,
    strategy: str | None = None,
) -> Plan:
    """Tells which kernel a row operation would run on a contiguous tensor, without compiling it.

    Inside `emulate`, a plan for "cpu" is one for the emulated GPU.

    Args:
        op: "softmax", "log_softmax", "cross_entropy", "cumsum", "cumprod", or any `op` of `reduce`.
        shape: The input's sizes.
        dtype: The input's: float16, bfloat16, float32 or float64.
        device: The CPU or a CUDA device.
        dim: The dimension along which rows lie. Leave it out for "cross_entropy", whose classes are
            dimension 1.
        layout: Forces "coalesced", "contiguous" or "split_rows" on a GPU kernel.
        strategy: Forces "thread", "warp", "block" or "split".

    Returns:
        A `Plan`, which describes the kernel and can run it.

    Raises:
        TypeError: `dtype` is not one of the four, or `dim` is not an integer.
        ValueError: A name, the shape or the device is invalid, or the forced choice is impossible. The CPU
            refuses `layout`, "warp" and "block"; a scan refuses "coalesced"; and a row that fits one tile
            refuses "split".
        IndexError: `dim` is out of range, or it is empty and `op` has no value for an empty row.

    Example:
        >>> import fused_softmax
        >>> fused_softmax.plan("softmax", (64, 1000)).strategy
        'thread'
        >>> with fused_softmax.emulate("sm_80"):
        ...     fused_softmax.plan("softmax", (2, 1_000_000)).strategy
        'split'
    """
    check_choice("op", op, _OPS)
    if not isinstance(shape, Sequence) or not all(isinstance(size, Integral) and size >= 0 for size in shape):
        raise ValueError(f"shape must be a sequence of sizes, such as x.shape, not {shape!r}")
    check_dtype("dtype", dtype, FLOATS)
    for name, value, choices in (("layout", layout, LAYOUTS), ("strategy", strategy, STRATEGIES)):
        if value is not None:
            check_choice(name, value, choices)
    shape, target, forced = tuple(map(int, shape)), target_of(torch.device(device)), Forced(strategy, layout)
    if op == "cross_entropy" and len(shape) > 1:
        if dim != -1 and check_dim(dim, len(shape)) != 1:
            raise ValueError(f"dim is {dim}, but cross_entropy's classes are dimension 1: leave dim out")
        dim = 1
    dim = check_dim(dim, len(shape))
    check_reducible(op, shape, dim)

    x = meta([max(size, 1) for size in shape], dtype)
    call = RowCall(target, {"x": x}, op, dim, reduced_dtype(op, dtype), forced=forced, correction=1)
    assert call.geometry  # a contiguous tensor needs few axes
    tiling = call.tiling(call.geometry)[0]
    return Plan(op, shape, dtype, dim, 8 * tiling.workspace_size(call.geometry), target, forced, tiling)


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + Placement("", x.dtype, x.shape, x.stride(), 0).extent * x.element_size()

    return a.numel() > 0 and b.numel() > 0 and a.data_ptr() < end(b) and b.data_ptr() < end(a)
