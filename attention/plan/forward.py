"""The plans of the forward pass, for training and for inference."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention.calls import DECODE_MANY_KEYS, Append
from attention.effects import DECODE_EFFECTS
from attention.kernels.specs import AttentionSpec
from attention.options import UNBOUNDED
from attention.plan.append import AppendStep, append_step
from attention.plan.indices import checking_indices
from attention.plan.latent import latent_or_not
from attention.plan.protocols import Backend, DecodeRequest, Finish, Platform
from attention.plan.results import Allocate, must_start_as_zeros, result_allocator, trimmed
from attention.plan.sparse import with_key_lists
from attention.plan.workload import Side, Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES

_FEW_KEYS = 512  # up to so many, decode gains too little to give up the bits of training
_NO_DECODE = DecodeRequest(decoded=0, num_splits=0)
_UNSPLIT_DECODE = DecodeRequest(decoded=UNBOUNDED, num_splits=1)


@dataclass(frozen=True)
class ForwardPlan:
    """Allocates the results and runs the kernels.

    It returns out and the LSE, and for training also the shift and the normaliser. If the call has a tensor
    named "out" that the kernels can write, that is the first result.
    """

    is_training: bool
    value_dim: int
    is_padded: bool  # the kernels write a wider head than `value_dim`
    zeroes_out: bool
    new_out: Allocate
    new_lse: Allocate
    new_statistic: Allocate | None  # for the shift and the normaliser, if a kernel writes them
    kernels: tuple[Launch, ...]
    finish: Finish | None

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        q = tensors["q"]
        out = tensors.get("out")
        if out is None or self.is_padded or not _can_write(out, tensors):
            out = tensors["out"] = self.new_out(q)
        else:
            torch.autograd.graph.increment_version(out)
        if self.zeroes_out:
            out.zero_()
        lse = tensors["lse"] = self.new_lse(q)
        if self.new_statistic is not None:
            tensors["shift"] = self.new_statistic(q)
            tensors["normaliser"] = self.new_statistic(q)

        for kernel in self.kernels:
            kernel(tensors)
        if self.finish is not None:
            self.finish(out, tensors)

        if self.is_padded:
            out = trimmed(out, self.value_dim)
        if self.is_training:
            return out, lse, tensors["shift"], tensors["normaliser"]
        return out, lse


@dataclass(frozen=True)
class _AfterAppend:
    append: AppendStep
    attend: Plan

    def __call__(self, tensors: Tensors) -> Any:
        return self.attend(self.append(tensors))


def training_plan(backend: Backend, work: Workload) -> Plan:
    request = _UNSPLIT_DECODE if work.is_sparse else _NO_DECODE
    plan = _attention_plan(backend, work, request, is_training=True)
    return checking_indices(backend.platform.target, work, plan)


def inference_plan(backend: Backend, work: Workload, num_splits: int, append: Append | None) -> Plan:
    if num_splits != DECODE_MANY_KEYS:
        request = DecodeRequest(_decoded(backend, work, num_splits), num_splits)
    elif work.max_keys > _FEW_KEYS:
        request = DecodeRequest(_decoded(backend, work, num_splits=1), num_splits=1)
    else:
        request = _NO_DECODE
    plan = _attention_plan(backend, work, request, is_training=False)
    step = append_step(backend.platform, work, append) if append else None
    if step is not None:
        plan = _AfterAppend(step, plan)
    return checking_indices(backend.platform.target, work, plan)


def max_forward_tasks(work: Workload, spec: AttentionSpec) -> int:
    """Returns a bound on the forward kernel's tiles. Each packed sequence may end in a partial one."""
    slots, queries, heads, _ = work.q.shape
    tiles = slots * math.ceil(queries / spec.queries)
    if work.is_packed:
        tiles += work.batch
    return heads * tiles


def _decoded(backend: Backend, work: Workload, num_splits: int) -> int:
    """Returns up to how many queries a sequence goes to the decode kernel. A longer one goes to the forward.

    Where no sequence should be longer, the decode kernel takes all, so that `max_seqlen_q` stays only a hint.
    """
    if work.is_sparse:  # each query has keys of its own, as in decode
        return UNBOUNDED
    if not work.variant.has_only(DECODE_EFFECTS):
        return 0
    max_decoded = backend.max_decoded(work)
    if work.lengths.max_seqlen_q <= max_decoded:
        return UNBOUNDED
    if work.is_packed:
        return max_decoded
    return UNBOUNDED if num_splits > 1 else 0  # only the decode kernel splits


def _attention_plan(backend: Backend, work: Workload, request: DecodeRequest, *, is_training: bool) -> Plan:
    def plan_for(work: Workload) -> Plan:
        return _forward_plan(backend, work, request, is_training)

    return with_key_lists(backend.platform, work, partial(latent_or_not, backend.platform, plan_for))


def _forward_plan(backend: Backend, work: Workload, request: DecodeRequest, is_training: bool) -> ForwardPlan:
    kernels: list[Launch] = []
    if not work.is_empty and request.decoded != UNBOUNDED:
        surveyed = backend.platform.surveyed(work)
        kernels.append(surveyed.before(backend.forward(surveyed.work, request.decoded)))
    if not work.is_empty and request.decoded:
        kernels.append(backend.decode(work, request))
    writes_statistics = request.decoded != UNBOUNDED or work.is_sparse
    return forward_plan_with(
        backend.platform, work, kernels, is_training=is_training, writes_statistics=writes_statistics
    )


def forward_plan_with(
    platform: Platform,
    work: Workload,
    kernels: list[Launch],
    *,
    is_training: bool,
    writes_statistics: bool = True,
) -> ForwardPlan:
    """Returns the plan that runs `kernels`. With `writes_statistics`, one takes shift and normaliser."""
    slots, queries, heads, _ = work.q.shape
    per_query = slots, heads, queries
    _, value_dim = work.dims
    _, padded_dim = platform.padded_dims(work)
    if work.is_empty and work.problem.score.has_sink:
        kernels = [*kernels, sinks_alone]

    new_statistic = None
    if is_training:
        new_statistic = result_allocator(work, per_query, torch.float32)
    elif writes_statistics:
        new_statistic = allocator(per_query, torch.float32)

    finish = platform.output_finisher(work)
    return ForwardPlan(
        is_training=is_training,
        value_dim=value_dim,
        is_padded=padded_dim != value_dim,
        zeroes_out=must_start_as_zeros(work, Side.QUERIES, finish),
        new_out=allocator((slots, queries, heads, padded_dim), work.q.dtype),
        new_lse=result_allocator(work, per_query, torch.float32, unwritten=-math.inf),
        new_statistic=new_statistic,
        kernels=tuple(kernels),
        finish=finish,
    )


def sinks_alone(tensors: Tensors) -> None:
    """With no keys, a query's LSE is its sink."""
    tensors["lse"].copy_(tensors["token_sink"] if "token_sink" in tensors else tensors["sink"][:, None])


def _can_write(out: Tensor, tensors: Tensors) -> bool:
    """Whether kernels can write the caller's `out`: it is dense, aligned, and in no input's memory."""
    if not out.is_contiguous() or out.data_ptr() % VECTOR_BYTES:
        return False
    memory = out.untyped_storage().data_ptr()
    return [x.untyped_storage().data_ptr() for x in tensors.values()].count(memory) == 1
