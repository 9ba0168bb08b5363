"""From a public function to its plan, through the one cache of plans.

A *plan* is a function from a dictionary of a call's tensors, to which it may add, to the results. A *planner*
makes it from the target, the scalar arguments, and meta tensors with the same shapes, strides and alignment.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from fused_softmax.checks import PLAIN_TYPES, check_allocated
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES, cpu_stand_in, target_of
from fused_softmax.torch_internals import is_autocasting, is_forward_ad, is_observed

Plan = Callable[..., Any]

_MOST_PLANS = 1024
plans: dict[Hashable, Plan] = {}


def call(validate: Callable[..., Any], tensors: dict[str, Any], *options: Any) -> Any:
    """Runs the op and arguments that `validate(*options, **tensors)` returns, from nothing else.

    Validation costs more than a small kernel. So a call goes straight to its plan if it has the metadata of
    an earlier one, and nothing in PyTorch but autograd needs to see it. Only then does the plan get a tensor
    named "out", which it may use for its first result.
    """
    key, plan, given = None, None, {}
    if not (is_observed() or is_autocasting() or is_forward_ad()):
        # With the options' types, because True == 1 == 1.0.
        parts: list[Any] = [validate, options, cpu_stand_in.get(), get_num_threads(), *map(type, options)]
        try:
            for name, x in tensors.items():
                if x is not None:
                    if type(x) not in PLAIN_TYPES or not x.untyped_storage().data_ptr():
                        break
                    given[name] = x
                    parts += name, x.dtype, x.shape, x.stride(), x.device, x.is_neg()
                    parts += x.data_ptr() % VECTOR_BYTES, x.requires_grad and is_grad_enabled()
            else:
                plan = plans.get(key := tuple(parts))
        except (RuntimeError, TypeError):  # a tensor has no memory of its own, or an option is a list
            key = None
        if plan is not None:
            return plan(given)

    op, arguments = validate(*options, **tensors)
    if key is not None and _is_constant(options) and all(map(is_plain, given.values())):
        if op.for_training and needs_gradient(given.values()):
            op, arguments = op.for_training(arguments)
        converted = op.tensors_in(arguments)
        inputs = given.keys() if needs_gradient(given.values()) else given.keys() - {"out"}
        if converted.keys() == inputs and all(converted[name] is given[name] for name in inputs):
            return remember(key, op.undispatched(converted, arguments))(given)
    return op(**arguments)


def plan_for(planner: Callable[..., Plan], tensors: Tensors, **scalars: Any) -> Plan:
    parts: Any = [
        planner,
        cpu_stand_in.get(),
        get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    ]
    for name, x in tensors.items():
        if not x.untyped_storage().nbytes():  # it may have been freed since the forward pass
            check_allocated(name, x)
        parts += name, x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES, x.device
    key = (*parts, *scalars.items())
    if (plan := plans.get(key)) is None:
        target = target_of(next(iter(tensors.values())).device)
        plan = remember(key, planner(target, {name: as_meta(x) for name, x in tensors.items()}, **scalars))
    return plan


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return is_grad_enabled() and True in [x.requires_grad for x in tensors]


def is_plain(x: Any) -> bool:
    """Whether it is a tensor whose memory holds its values as they are, so that a kernel can read them."""
    try:
        return type(x) in PLAIN_TYPES and not (x.is_neg() or x.is_meta or x.is_nested) and x.data_ptr() != 0
    except RuntimeError:  # it is sparse, or a transform's wrapper
        return False


def remember(key: Hashable, plan: Plan) -> Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def as_meta(x: Tensor) -> Tensor:
    """A plan cannot read its values, or keep memory alive. Its `data_ptr` is that of `x` within a vector."""
    offset = x.data_ptr() % VECTOR_BYTES // x.element_size()
    return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), offset)


def _is_constant(option: object) -> bool:
    if isinstance(option, tuple):
        return all(map(_is_constant, option))
    return option is None or isinstance(option, int | float | str | torch.dtype)
