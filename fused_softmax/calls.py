"""Each row operation from checked arguments to results: what it allocates, and what it hands the engine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fused_softmax.execution import Scalars, execute
from fused_softmax.runtime.targets import Cpu, target_of
from fused_softmax.tiling.common import Forced

# Each reduction, and its value for a row of no elements, if it has one.
REDUCTIONS = {
    **{"sum": 0.0, "mean": math.nan, "max": None, "min": None, "prod": 1.0, "norm2": 0.0},
    **{"logsumexp": -math.inf, "var": math.nan, "std": math.nan, "argmax": None, "argmin": None},
}
ROW_TOTALS = ("loss", "target_weight", "shift", "pull")  # see engine/cross_entropy.py


def reduced_shape(shape: Sequence[int], dim: int, keepdim: bool) -> list[int]:
    return [*shape[:dim], *[1] * (keepdim and len(shape) > 0), *shape[dim + 1 :]]


def class_dim(logits: Tensor) -> int:
    return min(logits.dim() - 1, 1)


def softmax(
    x: Tensor,
    dim: int,
    dtype: torch.dtype,
    log: bool,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    tensors = {"x": x}
    if mask is not None:
        tensors["mask"] = mask.view(torch.uint8)
    if bias is not None:
        tensors["bias"] = bias
    return _elementwise("log_softmax" if log else "softmax", dim, dtype, tensors, _scaled(scale), causal)


def softmax_backward(
    grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, op: str, scale: float
) -> Tensor:
    return _elementwise(f"{op}_backward", dim, dtype, {"x": result, "grad": grad}, _scaled(scale))


def logsumexp_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    return _elementwise("softmax", dim, x.dtype, {"x": x, "factor": grad})


def scan(x: Tensor, op: str, dim: int, dtype: torch.dtype) -> Tensor:
    return _elementwise(f"cum{op}", dim, dtype, {"x": x})


def reduce(x: Tensor, op: str, dim: int, keepdim: bool, correction: float, dtype: torch.dtype) -> Tensor:
    result = x.new_empty(reduced_shape(x.shape, dim, keepdim), dtype=dtype)
    return reduce_into(result, x, op, dim, correction)


def reduce_into(
    result: Tensor, x: Tensor, op: str, dim: int, correction: float = 1, forced: Forced | None = None
) -> Tensor:
    scalars = (("correction", float(correction)),) if op in ("var", "std") else ()
    if x.numel():
        execute(op, dim, {"x": x, "result": result}, scalars, False, forced)
    elif (empty := REDUCTIONS[op]) is not None:
        result.fill_(empty)
    return result


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    dtype: torch.dtype,
    forced: Forced | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the `ROW_TOTALS`, and what the loss was divided by."""
    dim = class_dim(logits)
    if isinstance(target_of(logits.device), Cpu):  # on a GPU this would cost a sync
        _check_targets(target, logits.shape[dim], ignore_index)
    totals = logits.new_empty(
        (len(ROW_TOTALS), *target.shape), dtype=torch.promote_types(dtype, torch.float32)
    )
    rows = totals.unbind()
    if logits.numel():
        tensors, scalars = _loss_operands(logits, target, weight, ignore_index, smoothing)
        execute(
            "cross_entropy", dim, tensors | dict(zip(ROW_TOTALS, rows, strict=True)), scalars, False, forced
        )
    else:
        totals.zero_()
    if reduction == "none":
        return rows[0].to(dtype, copy=True), totals, totals.new_ones(())
    loss, divisor = reduce(totals[:2].view(2, target.numel()), "sum", 1, False, 0, totals.dtype).unbind()
    divisor = divisor.clone() if reduction == "mean" else totals.new_ones(())
    return (loss / divisor).to(dtype), totals, divisor


def cross_entropy_backward(
    factor: Tensor,
    totals: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    tensors, scalars = _loss_operands(logits, target, weight if smoothing else None, ignore_index, smoothing)
    tensors |= {
        "factor": factor.expand(target.shape),
        **dict(zip(ROW_TOTALS[1:], totals.unbind()[1:], strict=True)),
    }
    return _elementwise("cross_entropy_backward", class_dim(logits), logits.dtype, tensors, scalars)


def _elementwise(
    op: str,
    dim: int,
    dtype: torch.dtype,
    tensors: dict[str, Tensor],
    scalars: Scalars = (),
    causal: bool = False,
) -> Tensor:
    x = tensors["x"]
    out = tensors["out"] = x.new_empty(x.shape, dtype=dtype)
    if out.numel():
        execute(op, dim, tensors, scalars, causal)
    return out


def _scaled(scale: float) -> Scalars:
    return () if scale == 1 else (("scale", float(scale)),)


def _loss_operands(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[dict[str, Tensor], Scalars]:
    tensors = {"x": logits, "target": target} | ({} if weight is None else {"weight": weight})
    return tensors, (("ignore_index", ignore_index), *[("smoothing", float(smoothing))] * bool(smoothing))


def _check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    nearest = target.clamp(0, classes - 1)
    if classes and torch.equal(nearest, target):
        return
    bad = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if bad.numel():
        raise IndexError(
            f"target has {int(bad[0])}: use classes from 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )
