"""The row operations as PyTorch custom ops. Their tensors have the names that specs.py explains."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax.rows.plan.planner import plan_cross_entropy, plan_rows, result_shape
from fused_softmax.runtime.op import Op


def _result(x: Tensor, op: str, dim: int, dtype: torch.dtype, keepdim: bool = False, **_: Any) -> Tensor:
    return x.new_empty(result_shape(op, x.shape, dim, keepdim), dtype=dtype)


def _loss(x: Tensor, target: Tensor, dim: int, dtype: torch.dtype, reduction: str, **_: Any) -> Any:
    totals = _result(x, "cross_entropy", dim, torch.promote_types(dtype, torch.float32))
    loss = x.new_empty(target.shape if reduction == "none" else (), dtype=dtype)
    return loss, totals, totals.new_empty(len(totals))


def _row_op(name: str, parameters: str, no_gradient: str = "") -> Op:
    """`op` names the kernel, and `dtype` is that of the result."""
    parameters = f"Tensor x, str op, int dim, ScalarType dtype, {parameters}".removesuffix(", ")
    return Op(name, parameters, plan_rows, _result, no_gradient=no_gradient)


_LOSS = "Tensor target, Tensor? weight, SymInt ignore_index, float smoothing"

softmax = _row_op("softmax", "Tensor? mask, Tensor? bias, float scale, bool causal")
softmax_backward = _row_op("softmax_backward", "Tensor grad, float scale")
reduce = _row_op("reduce", "bool keepdim, float correction")
logsumexp_backward = _row_op("logsumexp_backward", "Tensor factor")
scan = _row_op("scan", "")
cross_entropy = Op(
    "cross_entropy",
    f"Tensor x, int dim, ScalarType dtype, {_LOSS}, str reduction",
    plan_cross_entropy,
    _loss,
    3,
)
cross_entropy_backward = _row_op(
    "cross_entropy_backward",
    f"{_LOSS}, Tensor factor, Tensor totals",
    "cross_entropy has no second derivative: use nll_loss of log_softmax where one is needed",
)
