"""Finds the kernels of the usual calls, for `python -m fused_softmax compile`."""

import pkgutil
from collections.abc import Callable, Sequence

import torch

from fused_softmax.rows.api.functional import log_softmax, softmax
from fused_softmax.rows.api.loss import cross_entropy
from fused_softmax.rows.api.sampling import sample
from fused_softmax.runtime.spec import Kernel, Spec
from fused_softmax.runtime.targets import Target, cpu_stand_in

# By name, because this package does not import `attention`.
_ATTENTION = "attention.tools.precompile:usual_calls"


def usual_kernels(
    target: Target,
    dtype: torch.dtype,
    shapes: Sequence[Sequence[int]],
    head_dims: Sequence[int],
    **options: object,
) -> list[Spec]:
    """Returns the kernels of the usual calls and their gradients. `options` are those of `usual_calls`."""

    def calls() -> None:
        for shape in shapes:
            _row_calls(torch.empty(shape, dtype=dtype, requires_grad=True))
        for dim in head_dims:
            pkgutil.resolve_name(_ATTENTION)(dtype, dim, **options)

    return kernels_of(calls, target)


def kernels_of(calls: Callable[[], object], target: Target) -> list[Spec]:
    """Makes the calls on a stand-in for `target`, which notes each kernel and runs none."""
    specs: list[Spec] = []

    def note(_: Target, spec: Spec) -> Kernel:
        return lambda arguments: lambda tensors: specs.append(spec)

    noting_class = type("Noting", (type(target),), {"load": note})  # a subclass gets the same back end
    token = cpu_stand_in.set(noting_class(**vars(target)))
    try:
        calls()
    finally:
        cpu_stand_in.reset(token)
    return list(dict.fromkeys(specs))


def _row_calls(x: torch.Tensor) -> None:
    target = torch.zeros(len(x), dtype=torch.int64)
    for result in (softmax(x), log_softmax(x), cross_entropy(x, target)):
        torch.autograd.grad(result, x, torch.empty_like(result))
    sample(x)
