"""The descriptors of the reductions and scans, with their gradients' formulas."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fused_softmax.checks import check_flag
from fused_softmax.rows.operations.descriptors import (
    RESULT,
    Gradient,
    Option,
    Passing,
    RowOperation,
    SavedCall,
    at_least_float32,
    by_name,
)
from fused_softmax.rows.operations.softmax import LOGSUMEXP_BACKWARD, SOFTMAX, SOFTMAX_STATE_SIZE
from fused_softmax.runtime.pytorch.refusal import refused
from fused_softmax.torch_internals import is_differentiated

_KERNELS = "fused_softmax.rows.kernels.common.reductions"

KEEPDIM = Option("keepdim", False, Passing.NEVER, check=check_flag)
CORRECTION = Option("correction", 1.0, Passing.SCALAR)


def _linear_tangent(call: SavedCall, tangent: Tensor) -> Tensor:
    return call.rerun(tangent)


def _sum_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    return grad


def _mean_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    return grad / call.length


def _extreme_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    """Ties share the gradient evenly, as in `torch.amax`."""
    is_extreme = at_least_float32(call.x == call.rerun(call.x.detach()))
    return grad / call.run(SUM, is_extreme) * is_extreme


def _product_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    """An element's slope is the product of the others. Zeros are set aside, to divide by none of them."""
    x = at_least_float32(call.x)
    is_zero = x == 0
    nonzero = x.masked_fill(is_zero, 1)
    of_nonzero_others = call.rerun(nonzero) / nonzero

    zero_count = is_zero.to(x.dtype)
    other_zeros = call.run(SUM, zero_count) - zero_count
    # Beside one other zero the slope is 0, but it grows with that zero, as the second derivative must see.
    zeros = x.masked_fill(~is_zero, 0)
    other_zero = (call.run(SUM, zeros) - zeros).masked_fill(other_zeros > 1, 0)
    largest = torch.finfo(x.dtype).max  # times 0, a product that has overflowed would be NaN
    beside_zeros = of_nonzero_others.clamp(-largest, largest) * other_zero
    return grad * torch.where(other_zeros == 0, of_nonzero_others, beside_zeros)


def _norm2_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    x = at_least_float32(call.x)
    return _over_root(grad, call.rerun(x)) * x


def _logsumexp_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    if is_differentiated():  # the fused kernel has no derivative
        return grad * call.run(SOFTMAX, call.x, grad.dtype)
    return call.run(LOGSUMEXP_BACKWARD, call.x, factor=grad)


def _variance_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    return 2 * at_least_float32(grad) * _deviations_per_degree(call, at_least_float32(call.x))


def _deviation_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    x = at_least_float32(call.x)
    direction = _deviations_per_degree(call, x)
    return _over_root(grad, call.rerun(x)) * direction


def _deviations_per_degree(call: SavedCall, x: Tensor) -> Tensor:
    """Returns each element's distance from the mean, over the row's degrees of freedom."""
    return (x - call.run(MEAN, x)) / max(call.length - call.option(CORRECTION), 0)


def _over_root(grad: Tensor, root: Tensor) -> Tensor:
    """Returns `grad / root`. Where the root is 0 it has no slope, and PyTorch takes 0."""
    return torch.where(root == 0, 0, at_least_float32(grad) / root.masked_fill(root == 0, 1))


def _cumsum_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    return call.run(CUMSUM, grad.flip(call.dim), call.dtype).flip(call.dim)


def _cumprod_gradient(call: SavedCall, grad: Tensor) -> Tensor:
    return refused(grad, grad.shape, "scan(x, 'prod') has no gradient: use torch.cumprod for one")


SUM = RowOperation(
    name="sum",
    kernel=f"{_KERNELS}:row_sum",
    options=(KEEPDIM,),
    result=RESULT,
    state_size=1,
    widens=True,
    autocast_devices=("cuda",),
    gradient=Gradient(_sum_gradient, needs_input=False, tangent=_linear_tangent),
)
MEAN = RowOperation(
    name="mean",
    kernel=f"{_KERNELS}:row_mean",
    options=(KEEPDIM,),
    result=RESULT,
    state_size=1,
    widens=True,
    empty_value=math.nan,
    gradient=Gradient(_mean_gradient, needs_input=False, tangent=_linear_tangent),
)
MAX = RowOperation(
    name="max",
    kernel=f"{_KERNELS}:row_max",
    options=(KEEPDIM,),
    result=RESULT,
    state_size=1,
    empty_value=None,
    gradient=Gradient(_extreme_gradient),
)
MIN = replace(MAX, name="min", kernel=f"{_KERNELS}:row_min")
PROD = RowOperation(
    name="prod",
    kernel=f"{_KERNELS}:row_product",
    options=(KEEPDIM,),
    result=RESULT,
    state_size=1,
    widens=True,
    autocast_devices=("cpu", "cuda"),
    empty_value=1.0,
    gradient=Gradient(_product_gradient),
)
NORM2 = replace(SUM, name="norm2", kernel=f"{_KERNELS}:row_norm2", gradient=Gradient(_norm2_gradient))
LOGSUMEXP = RowOperation(
    name="logsumexp",
    kernel="fused_softmax.rows.kernels.common.softmax:logsumexp",
    options=(KEEPDIM,),
    result=RESULT,
    state_size=SOFTMAX_STATE_SIZE,
    autocast_devices=("cuda",),
    empty_value=-math.inf,
    gradient=Gradient(_logsumexp_gradient),
)
VAR = RowOperation(
    name="var",
    kernel=f"{_KERNELS}:row_variance",
    options=(KEEPDIM, CORRECTION),
    result=RESULT,
    state_size=3,  # Welford's count, mean and sum of squared deviations
    widens=True,
    empty_value=math.nan,
    gradient=Gradient(_variance_gradient),
)
STD = replace(VAR, name="std", kernel=f"{_KERNELS}:row_deviation", gradient=Gradient(_deviation_gradient))
ARGMAX = RowOperation(
    name="argmax",
    kernel=f"{_KERNELS}:row_argmax",
    options=(KEEPDIM,),
    result=RESULT,
    result_dtype=torch.int64,
    state_size=2,  # the extreme value and its column
    empty_value=None,
)
ARGMIN = replace(ARGMAX, name="argmin", kernel=f"{_KERNELS}:row_argmin")

CUMSUM = RowOperation(
    name="cumsum",
    kernel=f"{_KERNELS}:cumsum",
    state_size=1,
    scans=True,
    widens=True,
    autocast_devices=("cuda",),
    gradient=Gradient(_cumsum_gradient, needs_input=False, tangent=_linear_tangent),
)
CUMPROD = replace(
    CUMSUM,
    name="cumprod",
    kernel=f"{_KERNELS}:cumprod",
    splits_safely=False,  # alone, a part's product can overflow, and turn into NaN what is 0 in PyTorch
    gradient=Gradient(_cumprod_gradient, needs_input=False),
)

REDUCTIONS = by_name(SUM, MEAN, MAX, MIN, PROD, NORM2, LOGSUMEXP, VAR, STD, ARGMAX, ARGMIN)
SCANS = by_name(CUMSUM, CUMPROD)
