"""The row operations as PyTorch custom ops: what each hands the engine, and its shapes for tracing."""

import math
from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.plan.common import UNFORCED, Forced
from fused_softmax.rows.plan.planner import Call, Scalars, execute, result_shape
from fused_softmax.runtime.dispatch import Op
from fused_softmax.runtime.targets import Cpu, target_of


def class_dim(rank: int) -> int:
    return min(rank - 1, 1)


def correction_for(op: str, correction: float) -> Scalars:
    return (("correction", float(correction)),) if op in ("var", "std") else ()


def scaled(scale: float) -> Scalars:
    return () if scale == 1 else (("scale", float(scale)),)


def _softmax(
    x: Tensor,
    dim: int,
    dtype: torch.dtype,
    log: bool,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    inputs = {"x": x}
    if mask is not None:
        inputs["mask"] = mask.view(torch.uint8)
    if bias is not None:
        inputs["bias"] = bias
    return execute(Call("log_softmax" if log else "softmax", dim, dtype, scaled(scale), causal), inputs)


def _softmax_backward(
    grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, op: str, scale: float
) -> Tensor:
    return execute(Call(f"{op}_backward", dim, dtype, scaled(scale)), {"x": result, "grad": grad})


def _reduce(x: Tensor, op: str, dim: int, keepdim: bool, correction: float, dtype: torch.dtype) -> Tensor:
    return execute(Call(op, dim, dtype, correction_for(op, correction), keepdim=keepdim), {"x": x})


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    dtype: torch.dtype,
    forced: Forced = UNFORCED,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the `ROW_TOTALS`, and the sum of each over the rows."""
    dim, wide = class_dim(logits.dim()), torch.promote_types(dtype, torch.float32)
    inputs, scalars = _loss_operands(logits, target, weight, ignore_index, smoothing)
    totals = execute(Call("cross_entropy", dim, wide, scalars, forced=forced), inputs)
    by_row = totals if totals.dim() == 2 else totals.view(len(totals), target.numel())
    sums = execute(Call("sum", 1, wide), {"x": by_row})
    # The kernel gives a bad target the weight NaN. On a GPU, looking would cost a sync.
    if isinstance(target_of(logits.device), Cpu) and (math.isnan(sums.tolist()[1]) or not logits.numel()):
        _refuse_bad_targets(target, logits.shape[dim], ignore_index)
    if reduction == "mean":
        return (sums[0] / sums[1]).to(dtype), totals, sums
    return (sums if reduction == "sum" else totals)[0].to(dtype, copy=True), totals, sums


def _loss_shapes(logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    reduction, dtype = rest[-2:]
    shape = result_shape("cross_entropy", logits.shape, class_dim(logits.dim()))
    totals = logits.new_empty(shape, dtype=torch.promote_types(dtype, torch.float32))
    loss = logits.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    return loss, totals, totals.new_empty(shape[0])


def _cross_entropy_backward(factor: Tensor, totals: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    inputs, scalars = _loss_operands(logits, *rest)
    inputs |= {"factor": factor, "totals": totals}
    return execute(Call("cross_entropy_backward", class_dim(logits.dim()), logits.dtype, scalars), inputs)


def _loss_operands(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[dict[str, Tensor], Scalars]:
    inputs = {"x": logits, "target": target} | ({} if weight is None else {"weight": weight})
    return inputs, (("ignore_index", ignore_index), *[("smoothing", float(smoothing))] * bool(smoothing))


def _refuse_bad_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    bad = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if bad.numel():
        raise IndexError(
            f"target has {int(bad[0])}: use classes from 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )


_LOSS = "Tensor logits, Tensor target, Tensor? weight, SymInt ignore_index, float smoothing"

softmax = Op(
    "softmax",
    "Tensor x, int dim, ScalarType dtype, bool log, "
    "float scale=1.0, Tensor? mask=None, Tensor? bias=None, bool causal=False",
    _softmax,
    lambda x, dim, dtype, *_: x.new_empty(x.shape, dtype=dtype),
)
softmax_backward = Op(
    "softmax_backward",
    "Tensor grad, Tensor result, int dim, ScalarType dtype, str op, float scale",
    _softmax_backward,
    lambda grad, result, dim, dtype, *_: result.new_empty(result.shape, dtype=dtype),
)
reduce = Op(
    "reduce",
    "Tensor x, str op, int dim, bool keepdim, float correction, ScalarType dtype",
    _reduce,
    lambda x, op, dim, keepdim, _, dtype: x.new_empty(result_shape(op, x.shape, dim, keepdim), dtype=dtype),
)
logsumexp_backward = Op(
    "logsumexp_backward",
    "Tensor grad, Tensor x, int dim",
    lambda grad, x, dim: execute(Call("softmax", dim, x.dtype), {"x": x, "factor": grad}),
    lambda grad, x, dim: x.new_empty(x.shape),
)
scan = Op(
    "scan",
    "Tensor x, str op, int dim, ScalarType dtype",
    lambda x, op, dim, dtype: execute(Call(f"cum{op}", dim, dtype), {"x": x}),
    lambda x, op, dim, dtype: x.new_empty(x.shape, dtype=dtype),
)
cross_entropy = Op(
    "cross_entropy", f"{_LOSS}, str reduction, ScalarType dtype", _cross_entropy, _loss_shapes, results=3
)
cross_entropy_backward = Op(
    "cross_entropy_backward",
    f"Tensor factor, Tensor totals, {_LOSS}",
    _cross_entropy_backward,
    lambda factor, totals, logits, *_: logits.new_empty(logits.shape),
)
