"""The attention kernels as PyTorch custom ops: their arguments, their planners and their results' shapes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attention.calls import backward_of, inference_of
from attention.descriptors import Descriptor
from attention.plan import plan_backward, plan_forward, plan_inference, plan_merge
from attention.problem import OPTIONS, problem_of
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, parameters_of
from fused_softmax.runtime.pytorch.schema import SchemaType as Type
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import teach_inductor_storage_offsets


def _declaration(option: Descriptor) -> Parameter:
    kinds = {
        type(None): Type.OPTIONAL_TENSOR,
        tuple: Type.TENSOR_LIST,
        int: Type.SYM_INT,
        float: Type.FLOAT,
        str: Type.STR,
        bool: Type.BOOL,
    }
    return Parameter(option.name, kinds[type(option.default)])


_OPTIONS = (
    *(_declaration(option) for option in OPTIONS if option.schema_version == 1),
    Parameter("deterministic", Type.BOOL),
)
_PROBLEM = parameters_of(q=Type.TENSOR, k=Type.TENSOR, v=Type.TENSOR) + _OPTIONS
_FOR_INFERENCE = (
    "a KV cache or a block_table has no backward, nor has a descale or an 8-bit k: "
    "train with flash_attn_func, or packed k and v"
)

RESULTS = ("out", "lse", "shift", "normaliser")  # the backward pass takes the LSE as the last two


def _with_added_fields(parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    """They follow an op's own parameters, with defaults, so that older exported programs still fit."""
    added = [replace(_declaration(x), default=x.default) for x in OPTIONS if x.schema_version > 1]
    return (*parameters, *added)


def _planner(
    plan: Callable[[Target, Any], Plan], call_of: Callable[[dict[str, Any]], Any]
) -> Callable[..., Plan]:
    """Returns an op's planner, which groups the op's arguments into the call that `plan` takes."""

    def planner(target: Target, tensors: Tensors, **scalars: Any) -> Plan:
        captured = [x for name, x in tensors.items() if name.startswith("captured")]
        return plan(target, call_of({**tensors, **scalars, "captured": captured}))

    return planner


def _forward_results(q: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, ...]:
    slots, queries, heads, _dim = q.shape
    rows = (q.new_empty((slots, heads, queries), dtype=torch.float32) for _ in RESULTS[1:])
    return q.new_empty((slots, queries, heads, v.shape[3])), *rows


def _backward_results(**arguments: Any) -> tuple[Tensor, ...]:
    call = backward_of(arguments)
    problem, lse = call.problem, call.lse
    grads = (x.new_empty(x.shape) for x in (problem.q, problem.k, problem.v))
    delta = lse.new_empty(0 if problem.score.sink is None else lse.shape)
    dcaptured = lse.new_empty(call.learned_size, dtype=torch.float64)
    return *grads, lse.new_empty(call.recorded_shape), delta, dcaptured


def _inference(name: str, parameters: tuple[Parameter, ...]) -> Op:
    def results(**arguments: Any) -> tuple[Tensor, ...]:
        if "new_k" in arguments and any(
            isinstance(arguments[x].storage_offset(), torch.SymInt) for x in "kv"
        ):
            teach_inductor_storage_offsets()  # here, because it imports Inductor, which takes seconds
        return _forward_results(**arguments)[:2]

    parameters = _with_added_fields(parameters + parameters_of(num_splits=Type.INT))
    return Op(name, parameters, _planner(plan_inference, inference_of), results, 2, _FOR_INFERENCE)


attention = Op(
    "attention",
    _with_added_fields(_PROBLEM),
    _planner(plan_forward, problem_of),
    _forward_results,
    len(RESULTS),
)
# Without `has_all_keys`, the LSE is that of more keys than these, as in ring attention.
attention_backward = Op(
    "attention_backward",
    _with_added_fields(
        _PROBLEM
        + parameters_of(out=Type.TENSOR, lse=Type.TENSOR, shift=Type.TENSOR, normaliser=Type.TENSOR)
        + parameters_of(dout=Type.TENSOR, dlse=Type.OPTIONAL_TENSOR)
        + parameters_of(record=Type.STR, learned=Type.STR, has_all_keys=Type.BOOL)
    ),
    _planner(plan_backward, backward_of),
    _backward_results,
    6,
    "attention has no second derivative: use PyTorch's math back end where one is needed",
)
attend = _inference("attend", _PROBLEM)  # `inference`, or where a gradient is needed `attention`
inference = _inference("inference", _PROBLEM)
inference_with_append = _inference(
    "inference_with_append",
    tuple(replace(each, mutated=each.name in ("k", "v")) for each in _PROBLEM)
    + parameters_of(new_k=Type.TENSOR, new_v=Type.TENSOR)
    + parameters_of(cos=Type.OPTIONAL_TENSOR, sin=Type.OPTIONAL_TENSOR, interleaved=Type.BOOL),
)
merge = Op(
    "merge",
    parameters_of(outs=Type.TENSOR, lses=Type.TENSOR),
    lambda target, tensors: plan_merge(target, **tensors),
    lambda outs, lses: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
    2,
)
