"""From a public function to its plan, through the one cache of plans.

A *plan* is a function from a dictionary of a call's tensors, to which it may add, to the results. A *planner*
makes it from the target, meta tensors with the same shapes, strides and alignment, and the scalars by name.
A `GrowingPlan` serves other shapes and strides too, as its op's `Growth` describes.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from fused_softmax.checks import PLAIN_TYPES, check_allocated
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES, cpu_stand_in, target_of
from fused_softmax.torch_internals import is_autocasting, is_forward_ad, is_observed

Plan = Callable[[Tensors], Any]  # returns a tensor, or a tuple of them
Planner = Callable[..., Plan]  # (target, meta tensors, **scalars); each op has its own scalars
AnyPlan = TypeVar("AnyPlan", bound=Plan)


@dataclass(frozen=True, slots=True)
class Growth:
    """Says which of a call's arguments follow a length that changes from call to call, as a KV cache's does.

    A `GrowingPlan`'s key leaves out those `scalars`, and the shapes and strides of those `tensors`. In
    their place it has their `summary`, which must tell apart any calls that validation or the plan treats
    differently.
    """

    tensors: tuple[str, ...]
    scalars: tuple[str, ...]
    summary: Callable[[Tensors], Hashable]


@dataclass(frozen=True, slots=True)
class GrowingPlan:
    """A plan that serves every call with the same summary. Any other serves only the same lengths."""

    plan: Plan

    def __call__(self, tensors: Tensors) -> Any:
        return self.plan(tensors)


class Runnable(Protocol):
    """What `call` needs of an `Op`."""

    def __call__(self, **arguments: Any) -> Any: ...

    def plan_for_repeats(self, given: Tensors, arguments: dict[str, Any]) -> Plan | None: ...


_MAX_PLANS = 1024  # a program whose shapes never repeat must not grow without bound
_MAX_BRIEF_KEYS = 64
plans: dict[Hashable, Plan] = {}
_brief_keys: deque[Hashable] = deque()


def call(
    validate: Callable[..., tuple[Runnable, dict[str, Any]]],
    tensors: dict[str, Any],
    *options: Any,
    growth: Growth | None = None,
) -> Any:
    """Runs a public function's call. `validate(*options, **tensors)` returns its op and that op's arguments.

    Validation costs more than a small kernel. So a call goes straight to its plan if it has the metadata of
    an earlier one, and nothing in PyTorch but autograd needs to see it. For that, `validate` must depend on
    its arguments alone. On this path the plan also gets the caller's tensor "out", to write its result into.

    `growth` is that of the ops. With it, `validate` must accept all or none of the calls that have one
    summary, and choose the same op and options for them.
    """
    key = growing_key = None
    given = {}
    if not (is_observed() or is_autocasting() or is_forward_ad()):
        choices: list[Any] = [validate, options, *map(type, options)]  # the types, because True == 1 == 1.0
        try:
            for name, x in tensors.items():
                if x is not None:
                    if type(x) not in PLAIN_TYPES or x.is_neg() or not x.untyped_storage().data_ptr():
                        break  # a kernel cannot read it, so the call has no key
                    given[name] = x
                    choices.append(x.requires_grad and is_grad_enabled())
            else:
                key = _plan_key(choices, given)
            plan = plans.get(key)
        except (RuntimeError, TypeError):  # a tensor has no memory of its own, or an option is a list
            key = plan = None
        if plan is not None:
            return plan(given)
        if key is not None and growth is not None:
            growing_key = _growing_key(choices, given, growth)
            plan = plans.get(growing_key)
            if plan is not None:
                return _remember_briefly(key, plan)(given)

    op, arguments = validate(*options, **tensors)
    if key is not None and is_constant(options) and all(map(is_kernel_readable, given.values())):
        plan = op.plan_for_repeats(given, arguments)
        if isinstance(plan, GrowingPlan) and growing_key is not None:
            return remember(growing_key, plan.plan)(given)
        if plan is not None:
            return remember(key, plan)(given)
    return op(**arguments)


def plan_for(
    planner: Callable[..., AnyPlan], tensors: Tensors, growth: Growth | None = None, /, **scalars: Any
) -> AnyPlan:
    """Returns the planner's plan for validated arguments, and makes it only if the cache has none."""
    for name, x in tensors.items():
        if not x.untyped_storage().nbytes():  # it may have been freed since the forward pass
            check_allocated(name, x)
    # Only a backward planner reads the deterministic mode, and `call` holds no backward plan.
    choices = [planner, torch.are_deterministic_algorithms_enabled()]
    key = _plan_key([*choices, *scalars.items()], tensors)
    plan: Any = plans.get(key)  # the key has the planner, so this is one of its plans
    if plan is not None:
        return plan

    growing_key = None
    if growth is not None:
        steady = [(name, value) for name, value in scalars.items() if name not in growth.scalars]
        growing_key = _growing_key([*choices, *steady], tensors, growth)
        plan = plans.get(growing_key)
        if plan is not None:
            return _remember_briefly(key, plan)
    target = target_of(next(iter(tensors.values())).device)
    plan = planner(target, {name: as_meta(x) for name, x in tensors.items()}, **scalars)
    return remember(growing_key if growing_key and isinstance(plan, GrowingPlan) else key, plan)


def _plan_key(choices: list[Any], tensors: Tensors) -> Hashable:
    """Returns a plan's key: `choices`, and all else that a planner can see."""
    key = [*choices, cpu_stand_in.get(), get_num_threads()]
    for name, x in tensors.items():
        key += name, x.dtype, x.shape, x.stride(), x.device, x.data_ptr() % VECTOR_BYTES
    return tuple(key)


def _growing_key(choices: list[Any], tensors: Tensors, growth: Growth) -> Hashable | None:
    """Returns a `GrowingPlan`'s key, or None if the tensors are too far from valid to have a summary."""
    try:
        choices = [growth.summary(tensors), *choices]
    except (KeyError, ValueError):
        return None
    steady = {}
    for name, x in tensors.items():
        if name in growth.tensors:
            choices += name, x.dtype, x.device, x.data_ptr() % VECTOR_BYTES
        else:
            steady[name] = x
    return _plan_key(choices, steady)


def _remember_briefly(key: Hashable, plan: AnyPlan) -> AnyPlan:
    """Puts a growing plan in the cache under one length's key, which is quicker to make, and returns it.

    A model's other layers follow with that length. Then it never comes again, so such keys soon leave.
    """
    _brief_keys.append(key)
    if len(_brief_keys) > _MAX_BRIEF_KEYS:
        plans.pop(_brief_keys.popleft(), None)
    return remember(key, plan)


def as_meta(x: Tensor) -> Tensor:
    """Returns what a planner sees of a tensor. Its `data_ptr` is that of `x` within a vector.

    So a plan can neither depend on a tensor's values nor keep its memory alive.
    """
    offset = x.data_ptr() % VECTOR_BYTES // x.element_size()
    return torch.empty(0, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), offset)


def remember(key: Hashable, plan: AnyPlan) -> AnyPlan:
    """Puts a plan in the cache, and returns it."""
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd must record an op on these tensors."""
    if is_grad_enabled():
        for x in tensors:  # quicker than `any`
            if x.requires_grad:
                return True
    return False


def is_kernel_readable(x: Any) -> bool:
    """Whether `x` is a tensor whose memory holds its values as they are, so that a kernel can read them."""
    try:
        return type(x) in PLAIN_TYPES and not (x.is_neg() or x.is_meta or x.is_nested) and x.data_ptr() != 0
    except RuntimeError:  # it is sparse, or a transform's wrapper
        return False


def is_constant(option: object) -> bool:
    """Whether an option means the same in every call that has an equal one, as a function may not."""
    if isinstance(option, tuple):
        return all(map(is_constant, option))
    return option is None or isinstance(option, int | float | str | torch.dtype)
