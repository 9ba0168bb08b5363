"""Forward mode for an op: from dual tensors to its rule, and from the rule's results to dual tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from fused_softmax.checks import DUAL_LEVEL, no_tangent_error
from fused_softmax.runtime.spec import Tensors
from fused_softmax.torch_internals import is_untraceable_dual

ResultTangents = tuple[Tensor | None, ...]  # one per result. None is for a result that has no derivative
# From an op's arguments, without their tangents, and those tangents by name, to its results and theirs.
TangentRule = Callable[[dict[str, Any], Tensors], tuple[tuple[Tensor, ...], ResultTangents]]


def unpacked(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Returns the primals and the tangents of those tensors that have a tangent."""
    primals, tangents = {}, {}
    for name, x in tensors.items():
        primal, tangent = forward_ad.unpack_dual(x, level=DUAL_LEVEL)
        if tangent is None:
            continue
        if is_untraceable_dual(x):
            raise no_tangent_error(name, "under torch.compile and torch.export, use torch.func.jvp")
        primals[name] = primal
        tangents[name] = tangent
    return primals, tangents


def in_dtypes_of(results: tuple[Tensor, ...], tangents: ResultTangents) -> ResultTangents:
    """Rounds each tangent to its result's dtype, so that a rule may compute in a wider one."""
    return tuple(
        None if tangent is None else tangent.to(result.dtype)
        for result, tangent in zip(results, tangents, strict=True)
    )


def as_duals(results: tuple[Tensor, ...], tangents: ResultTangents) -> tuple[Tensor, ...]:
    return tuple(
        result if tangent is None else forward_ad.make_dual(result, tangent, level=DUAL_LEVEL)
        for result, tangent in zip(results, tangents, strict=True)
    )
