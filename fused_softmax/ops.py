"""The row operations as PyTorch custom ops, with their shapes for tracing."""

from typing import Any

import torch
from torch import Tensor

from fused_softmax import calls
from fused_softmax.dispatch import define


def _loss_shapes(logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    reduction, dtype = rest[-2:]
    totals = logits.new_empty(
        (len(calls.ROW_TOTALS), *target.shape), dtype=torch.promote_types(dtype, torch.float32)
    )
    return (
        logits.new_empty(target.shape if reduction == "none" else (), dtype=dtype),
        totals,
        totals.new_empty(()),
    )


_LOSS = "Tensor logits, Tensor target, Tensor? weight, SymInt ignore_index, float smoothing"

softmax = define(
    "softmax",
    "Tensor x, int dim, ScalarType dtype, bool log, "
    "float scale=1.0, Tensor? mask=None, Tensor? bias=None, bool causal=False",
    1,
    calls.softmax,
    lambda x, dim, dtype, *_: x.new_empty(x.shape, dtype=dtype),
)
softmax_backward = define(
    "softmax_backward",
    "Tensor grad, Tensor result, int dim, ScalarType dtype, str op, float scale",
    1,
    calls.softmax_backward,
    lambda grad, result, dim, dtype, *_: result.new_empty(result.shape, dtype=dtype),
)
reduce = define(
    "reduce",
    "Tensor x, str op, int dim, bool keepdim, float correction, ScalarType dtype",
    1,
    calls.reduce,
    lambda x, op, dim, keepdim, _, dtype: x.new_empty(
        calls.reduced_shape(x.shape, dim, keepdim), dtype=dtype
    ),
)
logsumexp_backward = define(
    "logsumexp_backward",
    "Tensor grad, Tensor x, int dim",
    1,
    calls.logsumexp_backward,
    lambda grad, x, dim: x.new_empty(x.shape),
)
scan = define(
    "scan",
    "Tensor x, str op, int dim, ScalarType dtype",
    1,
    calls.scan,
    lambda x, op, dim, dtype: x.new_empty(x.shape, dtype=dtype),
)
cross_entropy = define(
    "cross_entropy", f"{_LOSS}, str reduction, ScalarType dtype", 3, calls.cross_entropy, _loss_shapes
)
cross_entropy_backward = define(
    "cross_entropy_backward",
    f"Tensor factor, Tensor totals, {_LOSS}",
    1,
    calls.cross_entropy_backward,
    lambda factor, totals, logits, *_: logits.new_empty(logits.shape),
)
