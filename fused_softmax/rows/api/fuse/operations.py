"""The ATen operations that only fused functions have: those along a row, and those that change a shape.

Each takes the recorder and then ATen's own arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fused_softmax.formulas.rewrites import where
from fused_softmax.rows.api.fuse.axes import COLUMNS
from fused_softmax.rows.api.fuse.composites import COMPOSITES

if TYPE_CHECKING:
    from fused_softmax.rows.api.fuse.recorder import RowRecorder

Dim = int | Sequence[int] | None


def _per_row(recorder: "RowRecorder", op: str, dtype: torch.dtype, x: Any, dim: Dim, keepdim: bool) -> Any:
    step = recorder.record_along_rows(op, dtype, x, dim)
    if keepdim and x.dim() > 0:
        return recorder.symbol(step, (*x.shape[:-1], 1), dtype, COLUMNS)
    return recorder.symbol(step, x.shape[:-1], dtype, COLUMNS.moved_left(1))


def _as_float(recorder: "RowRecorder", op: str, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"{recorder.name} takes the {op} of {x.dtype}: convert it to a float")
    return x


def _count(recorder: "RowRecorder", like: Tensor) -> Tensor:
    """Returns the number of columns. As a Python number, each new one would be a new program."""
    return recorder.record("count", torch.int64).to(like.dtype)


def _sum(
    recorder: "RowRecorder", x: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return _per_row(recorder, "sum", x.dtype, x, dim, keepdim)


def _mean(
    recorder: "RowRecorder", x: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = _as_float(recorder, "mean", x.to(dtype or x.dtype))
    return _sum(recorder, x, dim, keepdim) / _count(recorder, x)


def _var(
    recorder: "RowRecorder", x: Tensor, dim: Dim = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    biased = _per_row(recorder, "var", _as_float(recorder, "var", x).dtype, x, dim, keepdim)
    count = _count(recorder, x)
    return biased * (count / (count - (1 if correction is None else correction)).clamp_min(0))


def _root(squares: Tensor) -> Tensor:
    """The square root, with the gradient 0 at 0 that PyTorch gives a norm and a standard deviation."""
    is_zero = squares == 0
    return where(is_zero, 0.0, where(is_zero, 1.0, squares).sqrt())


def _norm(
    recorder: "RowRecorder",
    x: Tensor,
    order: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    x = _as_float(recorder, "norm", x.to(dtype or x.dtype))
    if order == 1:
        return _sum(recorder, x.abs(), dim, keepdim)
    if order != 2:
        recorder.refuse(f"a norm of order {order}", "write it with sum or amax")
    return _root(_sum(recorder, x * x, dim, keepdim))


def _extreme(op: str, recorder: "RowRecorder", x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    if x.dim() and x.shape[-1] == 0:
        raise IndexError(f"{recorder.name} takes the {op} of rows that have no columns")
    return _per_row(recorder, op, torch.int64 if op.startswith("arg") else x.dtype, x, dim, keepdim)


def _with_position(
    op: str, recorder: "RowRecorder", x: Tensor, dim: Dim = None, keepdim: bool = False
) -> Any:
    """`max` or `min`. With a `dim` it also gives the position, which alone gets the gradient."""
    if dim is None:
        return _extreme(f"a{op}", recorder, x)
    position = _extreme(f"arg{op}", recorder, x, dim, keepdim=True)
    value = _gather(recorder, x, -1, position)
    return (value, position) if keepdim else (_squeeze(recorder, value, -1), _squeeze(recorder, position, -1))


def _any(recorder: "RowRecorder", x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    return _sum(recorder, (x != 0).float(), dim, keepdim) > 0


def _logsumexp(recorder: "RowRecorder", x: Tensor, dim: Dim, keepdim: bool = False) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    return _per_row(recorder, "logsumexp", x.dtype, x, dim, keepdim)


def _softmax(op: str, recorder: "RowRecorder", x: Any, dim: int, half_to_float: bool) -> Tensor:
    dtype = torch.float32 if half_to_float else _as_float(recorder, op, x).dtype
    return recorder.symbol(recorder.record_along_rows(op, dtype, x, dim), x.shape, dtype, COLUMNS)


def _gather(recorder: "RowRecorder", x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Tensor:
    if index.is_floating_point() or index.dtype == torch.bool:
        raise TypeError(f"{recorder.name} gathers by an index of {index.dtype}: convert it with .long()")
    if tuple(index.shape) != (*x.shape[:-1], 1) or not recorder.ends_at_columns(index):
        what = f"gather from {tuple(x.shape)} by an index of {tuple(index.shape)}"
        recorder.refuse(what, "gather one entry of each row at a time")
    step = recorder.record_along_rows("gather", x.dtype, x, dim, recorder.step_of(index, torch.int64))
    return recorder.symbol(step, index.shape, x.dtype, COLUMNS)


def _select(recorder: "RowRecorder", x: Any, dim: int, index: int) -> Tensor:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(f"{recorder.name} takes element {index} of {x.shape[dim]}")
    if x.shape[dim] == 1:
        return _squeeze(recorder, x, dim)
    column = recorder.step_of(int(index if index >= 0 else index + x.shape[dim]), torch.int64)
    step = recorder.record_along_rows("gather", x.dtype, x, dim, column)
    return recorder.symbol(step, x.shape[:-1], x.dtype, COLUMNS.moved_left(1))


def _view(recorder: "RowRecorder", x: Any, size: Sequence[int]) -> Tensor:
    """A computed value may only gain or lose dimensions of size 1, before or after all the others."""
    old = list(x.shape)
    new = list(torch.empty(old, device="meta").view(size).shape)
    if _without_ones(old) != _without_ones(new):
        what = f"a view of {tuple(old)} as {tuple(new)}"
        recorder.refuse(what, "reshape the arguments before computing with them, or the result outside")
    return recorder.symbol(x.step, new, x.dtype, x.end.moved_left(_trailing_ones(old) - _trailing_ones(new)))


def _trailing_ones(shape: list[int]) -> int:
    count = 0
    while count < len(shape) and shape[-1 - count] == 1:
        count += 1
    return count


def _without_ones(shape: list[int]) -> list[int]:
    """Strips the dimensions of size 1 from both ends."""
    return shape[_trailing_ones(shape[::-1]) : len(shape) - _trailing_ones(shape)]


def _unsqueeze(recorder: "RowRecorder", x: Tensor, dim: int) -> Tensor:
    return _view(recorder, x, torch.empty(x.shape, device="meta").unsqueeze(dim).shape)


def _squeeze(recorder: "RowRecorder", x: Tensor, *dim: Any) -> Tensor:
    return _view(recorder, x, torch.empty(x.shape, device="meta").squeeze(*dim).shape)


def _slice(recorder: "RowRecorder", x: Tensor, *where: Any) -> Tensor:
    if torch.ops.aten.slice(torch.empty(x.shape, device="meta"), *where).shape != x.shape:
        recorder.refuse("a slice of a computed value", "slice the arguments first, or the result outside")
    return _view(recorder, x, x.shape)


def _expand(recorder: "RowRecorder", x: Any, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    shape = torch.empty(x.shape, device="meta").expand(size).shape
    return recorder.symbol(x.step, shape, x.dtype, recorder.end_of_expanded(x))


def _filled(
    recorder: "RowRecorder", x: Tensor, size: Sequence[int], value: float, *, dtype: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or x.dtype
    single = recorder.record("cast", dtype, recorder.step_of(value, dtype))
    return _expand(recorder, single, size)


def _exp(recorder: "RowRecorder", x: Tensor) -> Tensor:
    """A mod takes exp2 of a product, whose rounding costs digits far from 0."""
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return recorder.record("exp", dtype, recorder.step_of(x, dtype), like=[x])


OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPOSITES,
    **{op: partial(_softmax, op) for op in ("softmax", "log_softmax")},
    **{op: partial(_extreme, op) for op in ("amax", "amin", "argmax", "argmin")},
    **{op: partial(_with_position, op) for op in ("max", "min")},
    "logsumexp": _logsumexp,
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **options: _root(_var(*args, **options)),
    "linalg_vector_norm": _norm,
    "any": _any,
    "all": lambda recorder, x, *args: ~_any(recorder, x == 0, *args),
    "gather": _gather,
    "select": _select,
    "view": _view,
    "unsafe_view": _view,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "slice": _slice,
    "expand": _expand,
    "new_zeros": lambda recorder, x, size, **options: _filled(recorder, x, size, 0, **options),
    "new_ones": lambda recorder, x, size, **options: _filled(recorder, x, size, 1, **options),
    "new_full": _filled,
    "exp": _exp,
}
