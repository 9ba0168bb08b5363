"""Plans: what would run, told without compiling anything, and a way to run exactly that."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_softmax.checks import FLOATS, check_choice, check_dim, check_dtype, check_tensor
from fused_softmax.rows.api.checks import check_reducible
from fused_softmax.rows.api.loss_checks import check_target, class_dim
from fused_softmax.rows.operations.descriptors import X, by_name
from fused_softmax.rows.operations.losses import CROSS_ENTROPY, TARGET, LossReduction, totals_dtype
from fused_softmax.rows.operations.reductions import REDUCTIONS, SCANS
from fused_softmax.rows.operations.softmax import SOFTMAXES
from fused_softmax.rows.plan.backend import WORKSPACE_DTYPE, TileReport
from fused_softmax.rows.plan.geometry import extent_of
from fused_softmax.rows.plan.losses import LossCall, plan_cross_entropy
from fused_softmax.rows.plan.planner import backend_for, run_rows
from fused_softmax.rows.plan.problem import RowCall, contiguous_problem
from fused_softmax.rows.plan.tiling import Forced, Strategy, Tiling
from fused_softmax.rows.specs import Layout, RowKernel
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.pytorch.dispatch import plan_for
from fused_softmax.runtime.targets import VECTOR_BYTES, Target, target_of

Choice = TypeVar("Choice", Layout, Strategy)

_OPERATIONS = {**SOFTMAXES, **by_name(CROSS_ENTROPY), **REDUCTIONS, **SCANS}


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
    _call: RowCall
    _tiling: Tiling[Any]
    _report: TileReport

    @property
    def strategy(self) -> str:
        """What reduces a row: a "thread", a "warp", a "block", or several of them in a "split"."""
        return self._tiling.strategy.value

    @property
    def layout(self) -> str | None:
        """Which GPU thread holds which element: "coalesced", "contiguous" or "split_rows". None on a CPU."""
        return None if self._report.layout is None else self._report.layout.value

    @property
    def tile(self) -> tuple[int, int]:
        """The (rows, columns) that are in registers, or in the CPU's cache, at a time."""
        return self._report.rows, self._report.cols

    @property
    def vectors(self) -> str:
        """Whether a vector holds adjacent columns of one row ("along") or adjacent rows ("across")."""
        return "across" if self._spec.across else "along"

    @property
    def bounds(self) -> str:
        """Which tiles test for the row's end: "none", all ("masked"), or the last ("branched")."""
        return self._report.bounds.value

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype of the kernel's arithmetic: `torch.float32` or `torch.float64`."""
        return getattr(torch, self._spec.task.accumulator)

    @property
    def bit_stable(self) -> bool:
        """Whether every run gives the same bits. Each strategy combines in a fixed order, without atomics."""
        return True

    @property
    def _spec(self) -> RowKernel:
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
        takes_target = TARGET in self._call.operation.operands
        if takes_target != (target is not None):
            raise TypeError("target goes with a plan for cross_entropy: pass it there, and only there")
        if target is not None:
            check_target(target, x)
        if out is None:
            return
        shape = () if takes_target else self._call.result_shape(x)
        dtype = self.dtype if takes_target else self._call.dtype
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
        tensors = {X.name: x.resolve_neg()}
        if target is not None:
            tensors[TARGET.name] = target.long()
            result = self._mean_loss(tensors)
        elif out is not None and out.data_ptr() % VECTOR_BYTES == 0:
            result = run_rows(self._call, tensors, out)
        else:
            result = run_rows(self._call, tensors)
        if out is None:
            return result
        torch.autograd.graph.increment_version(out)
        return out if result is out else out.copy_(result)

    def _mean_loss(self, tensors: dict[str, Tensor]) -> Tensor:
        call = LossCall(LossReduction.MEAN)
        run = plan_for(
            plan_cross_entropy, tensors, call=call, dim=self.dim, dtype=self.dtype, forced=self._call.forced
        )
        return run(tensors)[0]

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
    check_choice("op", op, _OPERATIONS)
    operation = _OPERATIONS[op]
    if not isinstance(shape, Sequence) or not all(isinstance(size, Integral) and size >= 0 for size in shape):
        raise ValueError(f"shape must be a sequence of sizes, such as x.shape, not {shape!r}")
    shape = tuple(map(int, shape))
    check_dtype("dtype", dtype, FLOATS)
    forced = Forced(
        layout=_choice("layout", layout, Layout), strategy=_choice("strategy", strategy, Strategy)
    )
    target = target_of(torch.device(device))

    sizes = [max(size, 1) for size in shape]  # an empty tensor runs no kernel, so take the nearest that does
    tensors = {X.name: meta(sizes, dtype)}
    if operation is CROSS_ENTROPY:
        dim = _checked_class_dim(dim, len(shape))
        tensors[TARGET.name] = meta(sizes[:dim] + sizes[dim + 1 :], torch.int64)
        kernel_dtype = totals_dtype(dtype)
    else:
        dim = check_dim(dim, len(shape))
        kernel_dtype = operation.result_dtype or dtype
    check_reducible(operation, shape, dim)

    call = RowCall(operation, dim, kernel_dtype, forced=forced)
    problem = contiguous_problem(call, tensors)
    backend = backend_for(target)
    tiling = backend.tiling(problem)
    workspace_bytes = tiling.workspace_size(problem.geometry) * WORKSPACE_DTYPE.itemsize
    return Plan(op, shape, dtype, dim, workspace_bytes, target, call, tiling, backend.report(tiling))


def _choice(name: str, value: str | None, choices: type[Choice]) -> Choice | None:
    if value is None:
        return None
    check_choice(name, value, [choice.value for choice in choices])
    return choices(value)


def _checked_class_dim(dim: int, rank: int) -> int:
    """Returns the dimension of cross-entropy's classes, which `dim` may name unless it is its default."""
    classes = class_dim(max(rank, 1))
    if check_dim(dim, rank) != classes and dim != -1:
        raise ValueError(f"dim is {dim}, but cross_entropy's classes are dimension 1: leave dim out")
    return classes


def _overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + extent_of(x.shape, x.stride()) * x.element_size()

    return a.numel() > 0 and b.numel() > 0 and a.data_ptr() < end(b) and b.data_ptr() < end(a)
