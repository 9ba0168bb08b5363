"""Latent heads, whose values are the first columns of their keys. Only a call's addresses tell."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from attention.plan.protocols import Platform
from attention.plan.workload import Workload
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors


def latent_or_not(platform: Platform, plan_for: Callable[[Workload], Plan], work: Workload) -> Plan:
    """Returns `plan_for(work)`, or if the heads may be latent, a plan that looks and runs the right one."""
    if not platform.may_be_latent(work):
        return plan_for(work)

    @functools.cache  # each is made when a call first needs it, because making it starts a compilation
    def plan_if(is_latent: bool) -> Plan:
        return plan_for(replace(work, is_latent=is_latent))

    return _LatentOrNot(plan_if)


@dataclass(frozen=True)
class _LatentOrNot:
    plan_if: Callable[[bool], Plan]

    def __call__(self, tensors: Tensors) -> Any:
        is_latent = tensors["k"].data_ptr() == tensors["v"].data_ptr()
        return self.plan_if(is_latent)(tensors)
