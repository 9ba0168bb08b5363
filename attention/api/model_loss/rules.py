"""What PyTorch's functions give for logits that are a `Formula`, without computing those whole.

A rule takes its function's arguments, with formulas in place of lazy logits. It returns a formula, several
of them, or a real tensor. It returns None for arguments that it cannot answer exactly.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attention.api.model_loss.formula import Epilogue, Formula, Linear
from fused_softmax import linear_cross_entropy

Operand = Formula | Tensor | float
Rule = Callable[..., Formula | tuple[Formula, ...] | Tensor | None]

# The logits that a reduction holds at a time: 32 MiB in float32, of which its backward has a few copies.
_BLOCK_LOGITS = 2**23


def _like(x: Formula) -> Tensor:
    """Returns a meta tensor on which PyTorch works out a result's shape or dtype, and raises its errors."""
    return torch.empty(x.shape, dtype=x.epilogue.dtype, device="meta")


def _is_last(dim: object, x: Formula) -> bool:
    return dim in (-1, len(x.shape) - 1)


# Dtypes, devices and shapes


def _same(input: Formula, **_: object) -> Formula:
    return input


def _cast(dtype: torch.dtype, input: Formula) -> Formula:
    return input.converted(dtype)


def _to(input: Formula, *args: Any, copy: bool = False, **kwargs: Any) -> Formula | None:
    like = torch.empty(0, dtype=input.epilogue.dtype, device=input.epilogue.device).to(*args, **kwargs)
    if copy or not like.is_floating_point():
        return None
    return input.converted(like.dtype, like.device)


def _reshaped(function: Callable[..., Tensor], input: Formula, *args: Any, **kwargs: Any) -> Formula | None:
    like = function(_like(input), *args, **kwargs)
    if like.shape[-1:] != input.shape[-1:] or like.dtype != input.epilogue.dtype:
        return None
    features = input.linear.features
    return input.with_features(features.reshape(*like.shape[:-1], features.shape[-1]))


def _split(tensor: Formula, sizes: int | list[int], dim: int = 0) -> tuple[Formula, ...] | None:
    if _is_last(dim, tensor):
        return None
    return tuple(tensor.with_features(part) for part in tensor.linear.features.split(sizes, dim))


def _dims_indexed_by(entry: object) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.dim()
    return 1


def _indexed(input: Formula, index: Any) -> Formula | None:
    """Any index of the rows is one of the features, and a slice of the classes is one of the weight."""
    entries = index if isinstance(index, tuple) else (index,)
    if not all(
        each is None or each is Ellipsis or isinstance(each, int | slice | Tensor) for each in entries
    ):
        return None
    if not any(each is Ellipsis for each in entries):
        entries = (*entries, Ellipsis)
    if entries[-1] is Ellipsis:
        if sum(map(_dims_indexed_by, entries)) < len(input.shape):
            return input.with_features(input.linear.features[entries])
        entries = entries[:-1]
    *rows, classes = entries
    if not isinstance(classes, slice):
        return None
    features, weight, bias = input.linear
    if classes != slice(None):
        weight = weight[classes]
        bias = None if bias is None else bias[classes]
    return replace(input, linear=Linear(features[(*rows, slice(None))], weight, bias))


# Arithmetic


def _per_class(other: Operand, x: Formula) -> Tensor | None:
    """Returns `other` as (classes,), if it is the same for every row of `x`."""
    classes = x.shape[-1]
    device = x.linear.weight.device
    if isinstance(other, int | float):
        return torch.full((classes,), other, dtype=x.epilogue.dtype, device=device)
    if not isinstance(other, Tensor) or other.dim() > len(x.shape) or math.prod(other.shape[:-1]) != 1:
        return None
    return other.reshape(-1).expand(classes).to(device)


def _result(linear: Linear, x: Formula, other: Operand) -> Formula:
    """Returns `linear` as the result of arithmetic between `x` and `other`."""
    dtype = torch.result_type(_like(x), _like(other) if isinstance(other, Formula) else other)
    return Formula(linear, Epilogue(dtype, x.epilogue.device))


def _formula_first(input: Operand, other: Operand) -> tuple[Formula, Operand]:
    if isinstance(input, Formula):
        return input, other
    assert isinstance(other, Formula)
    return other, input


def _multiplied(input: Operand, other: Operand) -> Formula | None:
    x, other = _formula_first(input, other)
    if isinstance(other, int | float):
        return replace(x, epilogue=x.epilogue.times(other))
    linear = x.as_linear()
    factors = _per_class(other, x)
    if linear is None or factors is None:
        return None
    if isinstance(other, Tensor) and other.numel() == 1:  # this spares a copy of the weight
        return _result(linear.times(factors[0]), x, other)
    return _result(linear.times_per_class(factors), x, other)


def _divided(input: Operand, other: Operand) -> Formula | None:
    return None if isinstance(other, Formula) else _multiplied(input, 1 / other)


def _added(input: Operand, other: Operand) -> Formula | None:
    x, other = _formula_first(input, other)
    linear = x.as_linear()
    if linear is None:
        return None
    if isinstance(other, Formula):
        second = other.as_linear()
        if second is None or other.shape != x.shape:
            return None
        return _result(linear.plus(second), x, other)
    addends = _per_class(other, x)
    return None if addends is None else _result(linear.plus_per_class(addends), x, other)


def _subtracted(input: Operand, other: Operand) -> Formula | None:
    if isinstance(other, Formula):
        return _added(input, replace(other, epilogue=other.epilogue.times(-1)))
    return _added(input, -other)


def _tanh(input: Formula) -> Formula | None:
    if input.epilogue.amplitude is not None:
        return None
    return replace(input, epilogue=replace(input.epilogue, amplitude=1.0))


def _in_place(rule: Callable[..., Formula | None], input: Operand, *others: Operand) -> Formula | None:
    if not isinstance(input, Formula):
        return None
    result = rule(input, *others)
    return None if result is None else result.converted(input.epilogue.dtype)


# Reductions over the classes


def _by_blocks(
    function: Callable[..., Tensor], input: Formula, dim: int | None = None, keepdim: bool = False
) -> Tensor | None:
    """Reduces a few rows' logits at a time. The backward pass computes each block again."""
    if not _is_last(dim, input):
        return None

    def reduce(features: Tensor) -> Tensor:
        return function(input.with_features(features).values(), -1)

    *rows, classes = input.shape
    features = input.linear.features
    blocks = features.reshape(-1, features.shape[-1]).split(math.ceil(_BLOCK_LOGITS / classes))
    result = torch.cat([checkpoint(reduce, block, use_reentrant=False) for block in blocks]).view(rows)
    return result[..., None] if keepdim else result


def _cross_entropy(
    input: Formula,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if len(input.shape) > 2:  # then the classes are not the last dimension
        return None
    if target.is_floating_point() or size_average is not None or reduce is not None:
        return None
    features, linear_weight, linear_bias = input.linear
    scale, softcap = input.epilogue.scale_and_softcap()
    dtype = input.epilogue.dtype
    if torch.is_autocast_enabled(input.epilogue.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    with input.without_autocast():
        loss = linear_cross_entropy(
            features,
            linear_weight,
            target.to(features.device),
            linear_bias=linear_bias,
            weight=None if weight is None else weight.to(features.device),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            scale=scale,
            softcap=softcap,
            dtype=dtype,
        )
    return loss.to(input.epilogue.device)


_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze)
_REDUCTIONS = (Tensor.argmax, torch.argmax, Tensor.logsumexp, torch.logsumexp)

# These return the new formula. The caller sees to it that the old one is not read again.
IN_PLACE_RULES: dict[object, Rule] = {
    Tensor.mul_: partial(_in_place, _multiplied),
    Tensor.div_: partial(_in_place, _divided),
    Tensor.add_: partial(_in_place, _added),
    Tensor.sub_: partial(_in_place, _subtracted),
    Tensor.tanh_: partial(_in_place, _tanh),
}
# Only these take a formula anywhere but in their first argument.
ARITHMETIC_RULES: dict[object, Rule] = {
    **dict.fromkeys((Tensor.mul, torch.mul), _multiplied),
    **dict.fromkeys((Tensor.div, torch.div), _divided),
    **dict.fromkeys((Tensor.add, torch.add), _added),
    **dict.fromkeys((Tensor.sub, torch.sub), _subtracted),
    **dict.fromkeys((Tensor.tanh, torch.tanh), _tanh),
    **IN_PLACE_RULES,
}
RULES: dict[object, Rule] = {
    **ARITHMETIC_RULES,
    Tensor.contiguous: _same,
    Tensor.clone: _same,
    Tensor.float: partial(_cast, torch.float32),
    Tensor.double: partial(_cast, torch.float64),
    Tensor.half: partial(_cast, torch.float16),
    Tensor.bfloat16: partial(_cast, torch.bfloat16),
    Tensor.to: _to,
    Tensor.split: _split,
    Tensor.__getitem__: _indexed,
    **{function: partial(_reshaped, function) for function in _RESHAPES},
    **{function: partial(_by_blocks, function) for function in _REDUCTIONS},
    F.cross_entropy: _cross_entropy,
}
