"""The public functions. They validate, and leave the rest to the custom ops."""

from functools import partial

import torch
from torch import Tensor

from fused_softmax.checks import FLOATS, check_choice, check_dtype, check_floats, check_tensor
from fused_softmax.rows import autograd, ops, transforms  # noqa: F401 (they register the ops' rules)
from fused_softmax.rows.api.checks import checked_call, result_dtype
from fused_softmax.rows.api.shortcut import plain_softmax
from fused_softmax.rows.operations.reductions import CUMPROD, CUMSUM, LOGSUMEXP
from fused_softmax.rows.operations.softmax import LOG_SOFTMAX, SOFTMAX, Softmax
from fused_softmax.runtime.pytorch.dispatch import call
from fused_softmax.runtime.pytorch.op import OpCall

_SCANS = {"sum": CUMSUM, "prod": CUMPROD}  # by `scan`'s names for them


def softmax(
    x: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Returns the softmax of `x * scale + bias` along `dim`, over the elements that the masks keep.

    With no option it is `torch.softmax`. One kernel applies the options, in the order `dtype`, `scale`,
    `bias`, `mask`, `causal`. It has first and second derivatives, and a forward mode.

    A row with a NaN or `+inf` is all NaN. So is a row of only `-inf`, unless `mask`, `bias` or `causal` is
    given: then that row is 0. Except in float64, probabilities below about 2e-38 become 0.

    Args:
        x: float16, bfloat16, float32 or float64, of any shape and strides. With `dtype`, of any dtype.
        dim: The dimension along which the result sums to 1.
        dtype: The result's dtype, to which `x` is converted first. By default it is that of `x`, and under
            CUDA's autocast at least float32.
        scale: A number that multiplies `x`. It gets no gradient.
        mask: A boolean tensor that broadcasts to `x`. True keeps an element. A masked NaN has no effect.
        bias: A floating-point tensor that broadcasts to `x`. It gets a gradient.
        causal: Takes the last two dimensions as queries and keys, and masks the keys after each query.
            The last query sees every key.

    Returns:
        A contiguous tensor with the shape of `x`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `mask` or `bias` does not broadcast to `x` or is on another device, or `causal` is set
            and `x` has fewer than two dimensions.
        IndexError: `dim` is out of range.

    Example:
        >>> import torch
        >>> from fused_softmax import softmax
        >>> softmax(torch.tensor([[1.0, 2.0, 3.0]]))
        tensor([[0.0900, 0.2447, 0.6652]])
        >>> softmax(torch.zeros(2, 3), causal=True)
        tensor([[0.5000, 0.5000, 0.0000],
                [0.3333, 0.3333, 0.3333]])
    """
    if None is dtype is mask is bias and causal is False:
        result = plain_softmax(_softmax, x, dim, scale)
        if result is not None:
            return result
    return call(_softmax, {"x": x, "mask": mask, "bias": bias}, dim, dtype, scale, causal)


def log_softmax(
    x: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Returns the logarithm of `softmax`, which is accurate also where the softmax underflows.

    With no option it is `torch.log_softmax`. It has first and second derivatives, and a forward mode. A
    masked element is `-inf`, and gets the gradient 0. With `mask`, `bias` or `causal`, a row that is left
    empty is all `-inf`.

    Args:
        x: float16, bfloat16, float32 or float64, of any shape and strides. With `dtype`, of any dtype.
        dim: The dimension along which the result's exponentials sum to 1.
        dtype: The result's dtype, to which `x` is converted first. By default it is that of `x`, and under
            CUDA's autocast at least float32.
        scale: A number that multiplies `x`. It gets no gradient.
        mask: A boolean tensor that broadcasts to `x`. True keeps an element. A masked NaN has no effect.
        bias: A floating-point tensor that broadcasts to `x`, and is added after `scale`. It gets a gradient.
        causal: Takes the last two dimensions as queries and keys, and masks the keys after each query.
            The last query sees every key.

    Returns:
        A contiguous tensor with the shape of `x`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `mask` or `bias` does not broadcast to `x` or is on another device, or `causal` is set
            and `x` has fewer than two dimensions.
        IndexError: `dim` is out of range.

    Example:
        >>> import torch
        >>> from fused_softmax import log_softmax
        >>> log_softmax(torch.tensor([[0.0, -200.0]])).tolist()
        [[0.0, -200.0]]
    """
    if None is dtype is mask is bias and causal is False:
        result = plain_softmax(_log_softmax, x, dim, scale)
        if result is not None:
            return result
    return call(_log_softmax, {"x": x, "mask": mask, "bias": bias}, dim, dtype, scale, causal)


def logsumexp(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """Returns `log(sum(exp(x)))` along one dimension, without overflow, as `torch.logsumexp` does.

    It has first and second derivatives, and a forward mode. An empty row, or one of only `-inf`, gives
    `-inf`.

    Args:
        x: float16, bfloat16, float32 or float64, of any shape and strides. Integers and booleans are
            converted to the default dtype.
        dim: The dimension to reduce.
        keepdim: Whether the result keeps `dim`, with size 1.

    Returns:
        A contiguous tensor with one value per row. It has the dtype of `x`, and under CUDA's autocast at
        least float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        IndexError: `dim` is out of range.

    Example:
        >>> import torch
        >>> from fused_softmax import logsumexp
        >>> logsumexp(torch.tensor([[0.0, 0.0], [100.0, 100.0]]))
        tensor([  0.6931, 100.6931])
    """
    check_tensor("x", x)
    if not (x.is_floating_point() or x.is_complex()):
        x = x.to(torch.get_default_dtype())
    return reduce(x, LOGSUMEXP.name, dim, keepdim=keepdim)


def reduce(x: Tensor, op: str, dim: int = -1, *, keepdim: bool = False, correction: float = 1) -> Tensor:
    """Reduces `x` along one dimension, to one value per row.

    Half types accumulate in float32. Float32 sums, means, products, norms and variances accumulate in
    float64. The floating-point results have first and second derivatives, and a forward mode. Tied maxima or
    minima share the gradient evenly.

    Args:
        x: float16, bfloat16, float32 or float64, of any shape and strides.
        op: "sum", "mean", "prod", "norm2", "logsumexp", "var" or "std"; "max" or "min", which give the
            values alone, as `torch.amax` does; or "argmax" or "argmin", which give the index of the first
            extreme value, or of the first NaN.
        dim: The dimension to reduce.
        keepdim: Whether the result keeps `dim`, with size 1.
        correction: "var" and "std" divide by the row's length minus this.

    Returns:
        A contiguous tensor with one value per row. Indices are int64. Values have the dtype of `x`, or under
        autocast float32 where PyTorch's have.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `op` is unknown, or `correction` is given to another `op` than "var" or "std".
        IndexError: `dim` is out of range, or it is empty and `op` is "max", "min", "argmax" or "argmin".

    Example:
        >>> import torch
        >>> from fused_softmax import reduce
        >>> x = torch.tensor([[1.0, 5.0, 3.0], [4.0, 2.0, 0.0]])
        >>> reduce(x, "sum")
        tensor([9., 6.])
        >>> reduce(x, "argmax", keepdim=True)
        tensor([[1],
                [0]])
    """
    return call(_reduce, {"x": x}, op, dim, keepdim, correction)


def scan(x: Tensor, op: str, dim: int = -1) -> Tensor:
    """Returns the inclusive running sum or product along `dim`: `torch.cumsum` or `torch.cumprod`.

    Half types accumulate in float32, and float32 in float64. The sum has first and second derivatives, and a
    forward mode.

    Args:
        x: float16, bfloat16, float32 or float64, of any shape and strides.
        op: "sum" or "prod".
        dim: The dimension to scan.

    Returns:
        A contiguous tensor with the shape and dtype of `x`. Under CUDA's autocast it is at least float32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `op` is unknown.
        IndexError: `dim` is out of range.
        NotImplementedError: In the backward pass of "prod".

    Example:
        >>> import torch
        >>> from fused_softmax import scan
        >>> scan(torch.tensor([[1.0, 2.0, 3.0]]), "sum")
        tensor([[1., 3., 6.]])
    """
    return call(_scan, {"x": x}, op, dim)


def _reduce(op: str, dim: int, keepdim: bool, correction: float, x: Tensor) -> OpCall:
    check_floats("x", x)
    operation = ops.reduce.parse(op)
    dtype = result_dtype(operation, x)
    return checked_call(ops.reduce, operation, x, dim, dtype, keepdim=keepdim, correction=correction)


def _scan(op: str, dim: int, x: Tensor) -> OpCall:
    check_floats("x", x)
    check_choice("op", op, _SCANS)
    return checked_call(ops.scan, _SCANS[op], x, dim, result_dtype(_SCANS[op], x))


def _any_softmax(
    operation: Softmax,
    dim: int,
    dtype: torch.dtype | None,
    scale: float,
    causal: bool,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
) -> OpCall:
    check_tensor("x", x)
    if dtype is None:
        check_dtype("x", x.dtype, FLOATS)
        dtype = result_dtype(operation, x)
    else:
        check_dtype("dtype", dtype, FLOATS)
        if x.dtype not in FLOATS:  # the kernel converts only between floats
            x = x.to(dtype)
    checked = checked_call(
        ops.softmax, operation, x, dim, dtype, scale=scale, causal=causal, mask=mask, bias=bias
    )
    if causal and x.dim() < 2:
        raise ValueError(
            f"causal masks the last two dimensions, but x has {x.dim()}: give x a dimension of queries"
        )
    return checked


_softmax = partial(_any_softmax, SOFTMAX)
_log_softmax = partial(_any_softmax, LOG_SOFTMAX)
