"""The plans of the weights, their statistics and their gradients, and of a forward with its max scores.

kernels/common/weights.py describes the kernel. The weights' backward is attention's, which adds `dweights`
to its dP. It gets values of zeros, so narrow that their products cost little.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attention.calls import Backward, Weighing
from attention.kernels.specs import Goal, Workers
from attention.kernels.variant import TensorTypes, tensor_types
from attention.options import DWEIGHTS, MAX_SCORE, QUERY_POSITIONS
from attention.plan.backward import backward_plan
from attention.plan.forward import sinks_alone, training_plan
from attention.plan.indices import checking_indices
from attention.plan.protocols import Backend, Program
from attention.plan.results import Allocate, Filled, result_allocator, summed
from attention.plan.workload import Workload
from attention.problem import is_banded
from fused_softmax.runtime.launching.pages import allocator, meta
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors

_QUERIES_PER_SPLIT = 64  # a tile of any back end, or a few smaller ones
_MAX_MASS_COPIES = 32  # enough to fill a GPU with a few heads, in the memory of one head of 64 in 16 bits
_VALUE_DIM = 8  # the narrowest that a GPU reads in place
_WITH_MAX_SCORE: TensorTypes = ((MAX_SCORE.name, "float32"),)


@dataclass(frozen=True)
class _WeightsKernel:
    """Allocates tensors under their names, and runs the weights kernel."""

    allocators: Mapping[str, Allocate]
    launch: Launch | None  # None if there is no score
    checked_queries: int | None  # the bound on `query_positions`, if the target may look at them

    def __call__(self, tensors: Tensors) -> None:
        if self.checked_queries is not None:
            _check_positions(tensors[QUERY_POSITIONS.name], self.checked_queries)
        tensors["v"] = tensors["k"]
        for name, allocate in self.allocators.items():
            tensors[name] = allocate(tensors["q"])
        if self.launch is not None:
            self.launch(tensors)


def weights_plan(backend: Backend, call: Weighing) -> Plan:
    """Returns a plan whose results are the weights, the LSE, the shift and the normaliser."""
    work = _workload(call)
    shape = call.weights_shape
    new_weights: Allocate = allocator(shape, work.q.dtype)
    if is_banded(work.problem.mask) or work.length_tensors:  # no tile has the keys that no query of it sees
        new_weights = Filled(new_weights)
    allocators = {**_totals(work), "weights": new_weights}
    kernel = _kernel(backend, work, Goal.WEIGHTS, _splits(work), allocators)

    def plan(tensors: Tensors) -> tuple[Tensor, ...]:
        kernel(tensors)
        return tensors["weights"], tensors["lse"], tensors["shift"], tensors["normaliser"]

    return checking_indices(backend.platform.target, work, plan)


def statistics_plan(backend: Backend, call: Weighing) -> Plan:
    """Returns a plan whose results are the max scores, the LSE, the entropy and the keys' masses."""
    work = _workload(call, _WITH_MAX_SCORE)
    copies = min(_splits(work), _MAX_MASS_COPIES)
    slots, keys, _, _ = work.k.shape
    allocators: dict[str, Allocate] = {
        **_totals(work),
        MAX_SCORE.name: _per_query(work, -math.inf),
        "entropy": _per_query(work),
        "key_masses": Filled(allocator((copies, slots, work.heads, keys), torch.float32)),
    }
    kernel = _kernel(backend, work, Goal.STATISTICS, copies, allocators)

    def plan(tensors: Tensors) -> tuple[Tensor, ...]:
        kernel(tensors)
        return tensors[MAX_SCORE.name], tensors["lse"], tensors["entropy"], summed(tensors["key_masses"])

    return checking_indices(backend.platform.target, work, plan)


def weights_backward_plan(backend: Backend, call: Weighing, backward: Backward) -> Plan:
    """Returns a plan with the results of `BackwardPlan`, whose dv is empty. `backward.dout` is `dweights`."""
    work = _workload(call, tensor_types({DWEIGHTS.name: backward.dout}))
    find_delta = _kernel(backend, work, Goal.DELTA, _splits(work), {"dlse": _per_query(work)})

    v = meta((*work.k.shape[:3], _VALUE_DIM), work.q.dtype)
    out = meta((*work.q.shape[:3], _VALUE_DIM), work.q.dtype)
    problem = work.problem._replace(v=v)
    work = replace(work, problem=problem, record=backward.record, learned=backward.learned)
    backward = replace(backward, problem=problem, out=out, dout=out, dlse=backward.lse)
    differentiate = backward_plan(backend.serving(Program.BACKWARD, work.variant, work.dims), work, backward)

    def plan(tensors: Tensors) -> tuple[Tensor, ...]:
        q = tensors["q"]
        if not tensors[DWEIGHTS.name].numel():  # kernels clamp their indices into it, so they need an element
            tensors[DWEIGHTS.name] = tensors[DWEIGHTS.name].new_zeros(1, 1, 1, 1)
        find_delta(tensors)
        tensors["v"] = q.new_zeros(v.shape)
        tensors["out"] = tensors["dout"] = q.new_zeros(out.shape)
        dq, dk, _, *others = differentiate(tensors)
        return dq, dk, q.new_empty(0), *others

    return plan


def max_score_plan(backend: Backend, work: Workload) -> Plan:
    """Returns a plan with the results of `training_plan`, and then each query's max score."""
    work = replace(work, own_tensors=_WITH_MAX_SCORE)
    attend = training_plan(backend.serving(Program.FORWARD, work.variant, work.dims), work)
    new_max_score = _per_query(work, -math.inf)
    may_overlap = backend.platform.output_finisher(work) is not None  # that step then makes the LSE NaN

    def plan(tensors: Tensors) -> tuple[Any, ...]:
        max_score = tensors[MAX_SCORE.name] = new_max_score(tensors["q"])
        out, lse, *others = attend(tensors)
        if may_overlap:
            max_score.masked_fill_(lse.isnan(), math.nan)
        return out, lse, *others, max_score

    return plan


def _workload(call: Weighing, own_tensors: TensorTypes = ()) -> Workload:
    if call.query_positions is None:
        return Workload(call.problem, own_tensors=own_tensors)
    own_tensors += tensor_types({QUERY_POSITIONS.name: call.query_positions})
    return Workload(call.problem, own_tensors=own_tensors, all_queries=call.all_queries)


def _kernel(
    backend: Backend, work: Workload, goal: Goal, splits: int, allocators: Mapping[str, Allocate]
) -> _WeightsKernel:
    launch: Launch | None = None
    if not work.is_empty:
        launch = backend.weights(work, goal, Workers(work.batch, work.heads, splits))
    elif work.problem.score.has_sink and goal is not Goal.DELTA:
        launch = sinks_alone
    return _WeightsKernel(
        allocators, launch, work.all_queries if backend.platform.target.checks_values else None
    )


def _splits(work: Workload) -> int:
    """Workers loop until their sequence ends, so max_seqlen_q is only a hint here."""
    return max(math.ceil(work.lengths.max_seqlen_q / _QUERIES_PER_SPLIT), 1)


def _totals(work: Workload) -> dict[str, Allocate]:
    return {"lse": _per_query(work, -math.inf), "shift": _per_query(work), "normaliser": _per_query(work)}


def _per_query(work: Workload, unwritten: float = 0) -> Allocate:
    slots, queries, heads, _ = work.q.shape
    return result_allocator(work, (slots, heads, queries), torch.float32, unwritten)


def _check_positions(positions: Tensor, count: int) -> None:
    if bool(((positions < 0) | (positions >= count)).any()):
        raise IndexError(
            f"queries must hold positions from {-count} to {count - 1}, as q has {count} queries"
        )
