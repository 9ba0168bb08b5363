"""The plans of the JVP and the HVP: a forward and a backward pass that carry tangents."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attention.calls import Hvp
from attention.plan.backward import BackwardPlan, gradient_kernels, gradient_plan
from attention.plan.forward import ForwardPlan, forward_plan_with
from attention.plan.indices import checking_indices
from attention.plan.protocols import Backend
from attention.plan.results import Allocate, result_allocator, trimmed
from attention.plan.workload import Workload
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors


@dataclass(frozen=True)
class _JvpPlan:
    """Returns the forward's results for training, and the tangents of out and of the LSE."""

    forward: ForwardPlan
    new_out_tangent: Allocate
    new_lse_tangent: Allocate

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        q = tensors["q"]
        out_tangent = tensors["out_tangent"] = self.new_out_tangent(q)
        lse_tangent = tensors["lse_tangent"] = self.new_lse_tangent(q)
        results = self.forward(tensors)
        return *results, trimmed(out_tangent, self.forward.value_dim), lse_tangent


def jvp_plan(backend: Backend, work: Workload) -> Plan:
    slots, queries, heads, _ = work.q.shape
    _, padded_dim = backend.platform.padded_dims(work)
    kernel: Launch = _without_keys
    if not work.is_empty:
        surveyed = backend.platform.surveyed(work)
        kernel = surveyed.before(backend.jvp(surveyed.work))
    plan = _JvpPlan(
        forward=forward_plan_with(backend.platform, work, [kernel], is_training=True),
        new_out_tangent=result_allocator(work, (slots, queries, heads, padded_dim), work.q.dtype),
        new_lse_tangent=result_allocator(work, (slots, heads, queries), torch.float32),
    )
    return checking_indices(backend.platform.target, work, plan)


def hvp_plan(backend: Backend, work: Workload, call: Hvp) -> BackwardPlan:
    return gradient_plan(call, gradient_kernels(backend.platform, work, partial(backend.hvp, call=call)))


def _without_keys(tensors: Tensors) -> None:
    """With no keys, a query's LSE is its sink, and has its tangent."""
    if "sink_tangent" in tensors:
        tensors["lse_tangent"].copy_(tensors["sink_tangent"])
