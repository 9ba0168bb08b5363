"""Makes plans: picks kernels and their grids from a call's metadata, and binds all but the tensors.

The calls that these functions get hold meta tensors. A plan gets the real ones in a dictionary, under the
names of the op's parameters.

    backends.py                         gives a target its back end
    protocols.py                        what the shared plans ask of a back end
    forward.py, decode.py, backward.py  the shared plans, with append.py, latent.py, merge.py and sparse.py
    growth.py, step.py                  one plan for the steps of a generation, and its shortcut
    survey.py, block_sparse.py          which tiles a mask lets the kernels skip
    derivatives.py                      the plans of the JVP and the HVP
    select.py                           the plan of `select_keys`
    weights.py                          the plans of the weights, their statistics and the max scores
    cpu/, sm80/, sm90/                  the back ends; gpu/ has what the last two share
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from attention.calls import Append, Backward, Hvp, Inference, Jvp, KeySelection, Weighing
from attention.plan.backends import backend_for
from attention.plan.backward import backward_plan
from attention.plan.derivatives import hvp_plan, jvp_plan
from attention.plan.forward import inference_plan, training_plan
from attention.plan.growth import growing_tensors, grown, may_grow
from attention.plan.merge import merge_plan
from attention.plan.numbers import changing_numbers, loading_numbers
from attention.plan.protocols import Backend, Program
from attention.plan.select import select_plan
from attention.plan.weights import max_score_plan, statistics_plan, weights_backward_plan, weights_plan
from attention.plan.workload import Workload
from attention.problem import Problem, resolved
from fused_softmax.runtime.pytorch.dispatch import GrowingPlan, Plan
from fused_softmax.runtime.targets import Target


def plan_forward(target: Target, problem: Problem) -> Plan:
    """Plans a forward pass for training. The plan returns out, the LSE, the shift and the normaliser."""
    return _plan_attending(training_plan, target, problem)


def plan_inference(target: Target, call: Inference) -> Plan:
    """Plans a forward pass for inference. The plan appends any new tokens, and returns out and the LSE."""
    plan = partial(inference_plan, num_splits=call.num_splits, append=call.append)
    return _plan_attending(plan, target, call.problem, call.append)


def _plan_attending(
    plan: Callable[[Backend, Workload], Plan], target: Target, problem: Problem, append: Append | None = None
) -> Plan:
    grows = append is None and may_grow(problem)  # an append's checks for overlap take the exact strides
    problem, numbers = changing_numbers(resolved(grown(problem) if grows else problem))
    appended = append.new_k.shape[1] if append else 0
    work = Workload(problem, appended, growing=growing_tensors(problem) if grows else ())
    backend = backend_for(target).serving(Program.FORWARD, work.variant, work.dims)
    made = loading_numbers(numbers, plan(backend, work))
    return GrowingPlan(made) if grows else made


def plan_backward(target: Target, call: Backward) -> Plan:
    """Plans a backward pass. `BackwardPlan` says what the plan returns."""
    problem, numbers = changing_numbers(resolved(call.problem))
    work = Workload(problem, record=call.record, learned=call.learned)
    backend = backend_for(target).serving(Program.BACKWARD, work.variant, work.dims)
    return loading_numbers(numbers, backward_plan(backend, work, replace(call, problem=problem)))


def plan_max_score(target: Target, problem: Problem) -> Plan:
    """Like `plan_forward`, and the plan also returns each query's max score."""
    problem, numbers = changing_numbers(resolved(problem))
    return loading_numbers(numbers, max_score_plan(backend_for(target), Workload(problem)))


def plan_weights(target: Target, call: Weighing) -> Plan:
    """Plans `attention_weights`. The plan returns the weights, the LSE, the shift and the normaliser."""
    return _plan_weighing(weights_plan, target, call)


def plan_statistics(target: Target, call: Weighing) -> Plan:
    """Plans `attention_statistics`. The plan returns them in their public order."""
    return _plan_weighing(statistics_plan, target, call)


def plan_weights_backward(target: Target, calls: tuple[Weighing, Backward]) -> Plan:
    """Plans the weights' backward pass. The plan returns what that of `plan_backward` does."""
    call, backward = calls
    return _plan_weighing(partial(weights_backward_plan, backward=backward), target, call)


def _plan_weighing(plan: Callable[[Backend, Weighing], Plan], target: Target, call: Weighing) -> Plan:
    problem, numbers = changing_numbers(resolved(call.problem))
    return loading_numbers(numbers, plan(backend_for(target), replace(call, problem=problem)))


def plan_jvp(target: Target, call: Jvp) -> Plan:
    """Plans a forward pass with tangents. The plan returns `plan_forward`'s results, out' and LSE'."""
    problem, numbers = changing_numbers(resolved(call.problem))
    return loading_numbers(numbers, jvp_plan(backend_for(target), Workload(problem, tangents=call.tangents)))


def plan_hvp(target: Target, call: Hvp) -> Plan:
    """Plans the tangent of a backward pass. The plan returns the tangents of `plan_backward`'s results."""
    problem, numbers = changing_numbers(resolved(call.problem))
    work = Workload(problem, record=call.record, learned=call.learned, tangents=call.tangents)
    return loading_numbers(numbers, hvp_plan(backend_for(target), work, replace(call, problem=problem)))


def plan_merge(target: Target, outs: Tensor, lses: Tensor) -> Plan:
    """Plans `merge_attention_states`. The plan returns out and the LSE.

    `outs` is (parts, batch, queries, heads, dim), and `lses` is (parts, batch, heads, queries).
    """
    return merge_plan(backend_for(target).platform, outs, lses)


def plan_select(target: Target, call: KeySelection) -> Plan:
    """Plans `select_keys`. The plan returns the indices."""
    return select_plan(backend_for(target), call)
