"""The plan of the backward pass: how its tiles are divided among workers, and what they sum into."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from attention.calls import Backward, Differentiation
from attention.kernels.specs import AttentionSpec, Workers
from attention.plan.latent import latent_or_not
from attention.plan.protocols import Backend, Differentiate, Division, Platform
from attention.plan.results import Allocate, Filled, summed
from attention.plan.sparse import with_key_lists
from attention.plan.workload import Side, Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors

_MAX_SKEW = 16  # no more workers than a sequence of so many times the average length needs
_SMALL_SUMS = 2**20  # elements of `dcaptured` that any call may have, however small its q
_QUERY_AXIS, _KEY_AXIS = 2, 3  # of a record

Kernels = tuple[Division, Differentiate]


@dataclass(frozen=True)
class BackwardPlan:
    """Returns dq, dk, dv, the record, each query's delta if there is a sink, and the learned gradients."""

    differentiate: Differentiate
    record: str | None  # the name of the kernel's parameter
    new_record: Allocate  # in the shape that the kernel writes
    recorded_shape: tuple[int, ...]  # in which it is returned
    dcaptured_shape: tuple[int, int]  # copies, and elements
    has_delta: bool = False
    has_sink: bool = False
    has_dlse: bool = False

    def __call__(self, tensors: Tensors) -> tuple[Tensor, ...]:
        shift = tensors["shift"]
        recorded = self.new_record(shift)
        if self.record is not None:
            tensors[self.record] = recorded
        if self.has_delta:
            tensors["delta"] = torch.zeros_like(shift)
        if self.has_dlse:
            tensors["delta"].sub_(tensors["dlse"].masked_fill(tensors["lse"] == -math.inf, 0))
        dcaptured = tensors["dcaptured"] = shift.new_zeros(self.dcaptured_shape, dtype=torch.float64)
        gradients = self.differentiate(tensors)
        delta = tensors["delta"] if self.has_sink else shift.new_empty(0)
        return *gradients, recorded.sum_to_size(self.recorded_shape), delta, summed(dcaptured)


def backward_plan(backend: Backend, work: Workload, call: Backward) -> Plan:
    def plan_for(work: Workload) -> Plan:
        return _backward_plan(backend, work, call)

    if not work.is_sparse:  # only the sparse kernel has a latent variant
        return plan_for(work)
    return with_key_lists(backend.platform, work, partial(latent_or_not, backend.platform, plan_for))


def _backward_plan(backend: Backend, work: Workload, call: Backward) -> BackwardPlan:
    plan = gradient_plan(call, gradient_kernels(backend.platform, work, partial(backend.backward, call=call)))
    has_sink = work.problem.score.has_sink
    return replace(plan, has_delta=call.has_delta, has_sink=has_sink, has_dlse=call.dlse is not None)


def gradient_kernels(
    platform: Platform, work: Workload, plan: Callable[[Workload], Kernels]
) -> Kernels | None:
    """Plans a backward's or an HVP's kernels, after any survey of the masks. An empty call has none."""
    if work.is_empty:
        return None
    surveyed = platform.surveyed(work)
    division, differentiate = plan(surveyed.work)
    return division, surveyed.before(differentiate)


def gradient_plan(call: Differentiation, kernels: Kernels | None) -> BackwardPlan:
    """Returns the plan around a back end's `kernels`, of which an empty call has none. It makes no delta."""
    differentiate: Differentiate = _zero_gradients
    written_shape = call.recorded_shape
    learned_copies = 1
    if kernels is not None:
        division, differentiate = kernels
        written_shape = division.recorded_shape
        learned_copies = division.learned_copies
    return BackwardPlan(
        differentiate=differentiate,
        record=call.record.value.name if call.record else None,
        new_record=Filled(allocator(written_shape, torch.float32)),
        recorded_shape=call.recorded_shape,
        dcaptured_shape=(learned_copies, call.learned_size),
    )


def divide_backward(
    work: Workload,
    call: Differentiation,
    spec: AttentionSpec,
    *,
    outer: Side,
    max_learned_copies: int,
    deterministic_splits: Callable[[int], int] | None,
) -> Division:
    """Divides the tiles of a backward kernel's `outer` loop among workers.

    For a deterministic pass, in which each split costs a copy of the sums, `deterministic_splits` says how
    many splits of so many workers would keep the machine busy.
    """
    batch_workers = work.batch
    head_workers = work.kv_heads
    splits = _tiles_per_sequence(work, spec, outer)
    learned_copies = min(_learned_copies_that_fit(work, call), max_learned_copies) if call.learned else 1
    recorded_shape = call.recorded_shape
    copies = 1
    if deterministic_splits is not None:
        if call.record:  # one worker takes all the sequences, or heads, that share the mask
            batch_workers = min(batch_workers, recorded_shape[0])
            head_workers = min(head_workers, recorded_shape[1])
        if call.learned:  # each worker needs a copy of `dcaptured`
            if head_workers > learned_copies:
                head_workers = 1
            batch_workers = min(batch_workers, learned_copies // head_workers)
            splits = min(splits, learned_copies // head_workers // batch_workers)
        splits = copies = min(splits, deterministic_splits(batch_workers * head_workers))
        if call.record:
            recorded_shape = _with_own_sums(recorded_shape, spec, outer, splits)
    workers = Workers(batch_workers=batch_workers, head_workers=head_workers, splits=splits)
    return Division(workers, copies, recorded_shape, min(learned_copies, workers.total))


def _tiles_per_sequence(work: Workload, spec: AttentionSpec, outer: Side) -> int:
    """Workers loop until their sequence ends, so max_seqlen is only a hint, and a loose one costs little."""
    if outer is Side.QUERIES:
        tokens = work.q
        longest = work.lengths.max_seqlen_q
        tile = 1 if work.is_sparse else spec.queries
    else:
        tokens = work.k
        longest = work.lengths.max_seqlen_k
        tile = spec.keys
    average = math.prod(tokens.shape[:2]) / work.batch
    return max(math.ceil(min(longest, _MAX_SKEW * average) / tile), 1)


def _learned_copies_that_fit(work: Workload, call: Differentiation) -> int:
    """Returns how many copies of `dcaptured` take about the memory of q's gradient."""
    if call.learned_size >= 2**31:
        raise ValueError("score_mod learns over 2^31 elements: pass the bias as attn_mask")
    return max(max(work.q.numel() // 2, _SMALL_SUMS) // call.learned_size, 1)


def _with_own_sums(shape: tuple[int, ...], spec: AttentionSpec, outer: Side, splits: int) -> tuple[int, ...]:
    """Widens a record that broadcasts over queries or keys, so that no two threads add to one element.

    Each place in a tile gets a sum of its own, and along the outer loop so does each split.
    """
    sizes = list(shape)
    if shape[_QUERY_AXIS] == 1:
        sizes[_QUERY_AXIS] = spec.queries * splits if outer is Side.QUERIES else spec.queries
    if shape[_KEY_AXIS] == 1:
        sizes[_KEY_AXIS] = spec.keys * splits if outer is Side.KEYS else spec.keys
    return tuple(sizes)


def _zero_gradients(tensors: Tensors) -> list[Tensor]:
    return [tensors[name].new_zeros(tensors[name].shape) for name in ("q", "k", "v")]
