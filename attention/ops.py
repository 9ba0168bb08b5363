"""The attention kernels as PyTorch custom ops: their parameters, their planners and their results' shapes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attention.calls import (
    Differentiation,
    Record,
    backward_of,
    hvp_of,
    inference_of,
    jvp_of,
    key_selection_of,
)
from attention.descriptors import Descriptor
from attention.options import HEAD_TANGENTS, HVP_TOTALS, OPTIONAL_TANGENTS, ROTARY_SEQLENS
from attention.plan import (
    plan_backward,
    plan_forward,
    plan_hvp,
    plan_inference,
    plan_jvp,
    plan_max_score,
    plan_merge,
    plan_select,
)
from attention.plan.growth import KEY_GROWTH
from attention.problem import OPTIONS, SLOPES, captured_name, problem_of
from fused_softmax.runtime.pytorch.dispatch import Plan, Planner
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.schema import Parameter, SchemaType, parameters_of
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target
from fused_softmax.torch_internals import teach_inductor_storage_offsets

Call = TypeVar("Call")

_TYPE_BY_DEFAULT = {
    type(None): SchemaType.OPTIONAL_TENSOR,
    tuple: SchemaType.TENSOR_LIST,
    int: SchemaType.SYM_INT,
    float: SchemaType.FLOAT,
    str: SchemaType.STR,
    bool: SchemaType.BOOL,
}
_NO_BACKWARD = (
    "a KV cache or a block_table has no backward, nor has a descale or an 8-bit k: "
    "train with flash_attn_func, or packed k and v"
)
_NO_THIRD_DERIVATIVE = "attention has no third derivative: use PyTorch's math back end where one is needed"


class Results(NamedTuple):
    """The results of `attention`. The inference ops return only the first two."""

    out: Tensor
    lse: Tensor
    # The LSE in two parts, for the backward pass: beside a large max, one number would lose the sum.
    shift: Tensor  # each row's max score, divided by `shift_scale`
    normaliser: Tensor  # 1 / the sum of its exponentials


class Gradients(NamedTuple):
    """The results of `attention_backward`. Those that a call does not ask for are empty."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    recorded: Tensor  # see `Record`
    delta: Tensor  # rowsum(O * dO) - dLSE, for a sink's gradient
    dcaptured: Tensor  # the gradients of the learned tensors, flat and end to end


def backward_arguments(
    forward_arguments: Mapping[str, Any],
    results: Results,
    dout: Tensor,
    dlse: Tensor | None = None,
    *,
    record: Record | None = None,
    learned: Collection[int] = (),
    has_all_keys: bool = True,
) -> dict[str, Any]:
    """Returns the arguments of `attention_backward`, which `backward_of` reads back into a `Backward`."""
    return {
        **forward_arguments,
        **results._asdict(),
        "dout": dout,
        "dlse": dlse,
        "record": "" if record is None else record.value.name,
        "learned": learned_flags(forward_arguments, learned),
        "has_all_keys": has_all_keys,
    }


def learned_flags(forward_arguments: Mapping[str, Any], learned: Collection[int]) -> str:
    """Returns the numbers of learnable tensors as a schema has them, which `learned_of` parses."""
    flags = ["1" if index in learned else "0" for index in range(len(forward_arguments["captured"]))]
    if SLOPES in learned:
        flags.append("1")
    return "".join(flags)


def attention_parameters(own: Sequence[Parameter] = (), *, writes_cache: bool = False) -> list[Parameter]:
    """Returns an op's schema: q, k and v, the options, its `own` parameters, and the later options.

    Options that came after the first release go last and have defaults, so that its exported programs fit.
    """
    later = [option for option in OPTIONS if option.schema_version > 1]
    if writes_cache:
        later.append(ROTARY_SEQLENS)
    later.sort(key=lambda option: option.schema_version)
    return [
        Parameter("q", SchemaType.TENSOR),
        Parameter("k", SchemaType.TENSOR, mutated=writes_cache),
        Parameter("v", SchemaType.TENSOR, mutated=writes_cache),
        *(_parameter(option) for option in OPTIONS if option.schema_version == 1),
        Parameter("deterministic", SchemaType.BOOL),
        *own,
        *(replace(_parameter(option), default=option.default) for option in later),
    ]


def _parameter(option: Descriptor) -> Parameter:
    return Parameter(option.name, _TYPE_BY_DEFAULT[type(option.default)])


def planner_of(plan: Callable[[Target, Call], Plan], call_of: Callable[[Mapping[str, Any]], Call]) -> Planner:
    """Returns an op's planner, which groups the op's arguments into the call that `plan` takes."""

    def planner(target: Target, tensors: Tensors, **scalars: Any) -> Plan:
        captured: list[Tensor] = []
        while captured_name(len(captured)) in tensors:
            captured.append(tensors[captured_name(len(captured))])
        return plan(target, call_of({**tensors, **scalars, "captured": captured}))

    return planner


def _fake_inference(q: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    slots, queries, heads, _dim = q.shape
    out = q.new_empty((slots, queries, heads, v.shape[3]))
    return out, q.new_empty((slots, heads, queries), dtype=torch.float32)


def _fake_append(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    if isinstance(k.storage_offset(), torch.SymInt) or isinstance(v.storage_offset(), torch.SymInt):
        teach_inductor_storage_offsets()  # only now, because it imports Inductor, which takes seconds
    return _fake_inference(q, v)


def _fake_forward(q: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, ...]:
    out, lse = _fake_inference(q, v)
    return out, lse, lse.new_empty(lse.shape), lse.new_empty(lse.shape)


def _fake_jvp(q: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return *_fake_forward(q, v), *_fake_inference(q, v)


def _fake_with_max_score(q: Tensor, v: Tensor, **_: Any) -> tuple[Tensor, ...]:
    out, lse, *others = _fake_forward(q, v)
    return out, lse, *others, lse.new_empty(lse.shape)


def fake_backward(**arguments: Any) -> tuple[Tensor, ...]:
    call = backward_of(arguments)
    return _fake_gradients(call, call.lse.shape if call.problem.score.has_sink else (0,))


def _fake_hvp(**arguments: Any) -> tuple[Tensor, ...]:
    return _fake_gradients(hvp_of(arguments), (0,))


def _fake_gradients(call: Differentiation, delta_shape: Sequence[int]) -> tuple[Tensor, ...]:
    q, k, v, *_ = call.problem
    gradients = Gradients(
        dq=q.new_empty(q.shape),
        dk=k.new_empty(k.shape),
        dv=v.new_empty(v.shape),
        recorded=q.new_empty(call.recorded_shape, dtype=torch.float32),
        delta=q.new_empty(delta_shape, dtype=torch.float32),
        dcaptured=q.new_empty(call.learned_size, dtype=torch.float64),
    )
    return tuple(gradients)


def _fake_merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


def _fake_select(q: Tensor, count: int, **_: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], 1, count), dtype=torch.int32)


def _inference_op(name: str, parameters: Sequence[Parameter], fake: Callable[..., Any]) -> Op:
    planner = planner_of(plan_inference, inference_of)
    return Op(name, parameters, planner, fake, results=2, no_gradient=_NO_BACKWARD, growth=KEY_GROWTH)


_BACKWARD = parameters_of(
    **dict.fromkeys(Results._fields, SchemaType.TENSOR),
    dout=SchemaType.TENSOR,
    dlse=SchemaType.OPTIONAL_TENSOR,
    record=SchemaType.STR,
    learned=SchemaType.STR,
    has_all_keys=SchemaType.BOOL,
)
_TANGENTS = parameters_of(
    **dict.fromkeys(HEAD_TANGENTS, SchemaType.TENSOR),
    **{tangent.name: SchemaType.OPTIONAL_TENSOR for tangent in OPTIONAL_TANGENTS},
    learned=SchemaType.STR,
)
_HVP = parameters_of(**dict.fromkeys(("dout", *HVP_TOTALS), SchemaType.TENSOR), record=SchemaType.STR)
_APPEND = parameters_of(
    new_k=SchemaType.TENSOR,
    new_v=SchemaType.TENSOR,
    cos=SchemaType.OPTIONAL_TENSOR,
    sin=SchemaType.OPTIONAL_TENSOR,
    interleaved=SchemaType.BOOL,
)
_SPLITS = parameters_of(num_splits=SchemaType.INT)

# The forward and the backward pass of training.
attention = Op(
    "attention",
    attention_parameters(),
    planner_of(plan_forward, problem_of),
    _fake_forward,
    results=len(Results._fields),
    growth=KEY_GROWTH,
)
attention_backward = Op(
    "attention_backward",
    attention_parameters(_BACKWARD),
    planner_of(plan_backward, backward_of),
    fake_backward,
    results=len(Gradients._fields),
)
# The same two with tangents, from which higher_order.py makes forward mode and the second derivatives.
attention_jvp = Op(
    "attention_jvp",
    attention_parameters(_TANGENTS),
    planner_of(plan_jvp, jvp_of),
    _fake_jvp,
    results=len(Results._fields) + 2,
    no_gradient="attention has no forward mode over forward mode: take one of the two derivatives in reverse",
)
attention_hvp = Op(
    "attention_hvp",
    attention_parameters(_TANGENTS + _HVP),
    planner_of(plan_hvp, hvp_of),
    _fake_hvp,
    results=len(Gradients._fields),
    no_gradient=_NO_THIRD_DERIVATIVE,
)
without_third_derivative = Op(
    "without_third_derivative",
    parameters_of(x=SchemaType.TENSOR),
    lambda target, metas: lambda tensors: tensors["x"].clone(),
    lambda x: torch.empty_like(x),
    no_gradient=_NO_THIRD_DERIVATIVE,
)
# Like `attention`, with one more result: each query's max score over its keys, which has no gradient.
attention_with_max_score = Op(
    "attention_with_max_score",
    attention_parameters(),
    planner_of(plan_max_score, problem_of),
    _fake_with_max_score,
    results=len(Results._fields) + 1,
)
# These may run the decode kernel. Where a gradient is needed, `attend` gives way to `attention`.
attend = _inference_op("attend", attention_parameters(_SPLITS), _fake_inference)
inference = _inference_op("inference", attention_parameters(_SPLITS), _fake_inference)
inference_with_append = _inference_op(
    "inference_with_append", attention_parameters(_APPEND + _SPLITS, writes_cache=True), _fake_append
)
ATTENTION_OPS = (
    attention,
    attention_with_max_score,
    attention_backward,
    attend,
    inference,
    inference_with_append,
)
TANGENT_OPS = (attention_jvp, attention_hvp)

merge = Op(
    "merge",
    parameters_of(outs=SchemaType.TENSOR, lses=SchemaType.TENSOR),
    lambda target, tensors: plan_merge(target, **tensors),
    _fake_merge,
    results=2,
)

# q and k are (slots, rows, heads, dim), as in the attention ops, and k has one head.
select_keys = Op(
    "select_keys",
    parameters_of(
        q=SchemaType.TENSOR,
        k=SchemaType.TENSOR,
        weights=SchemaType.TENSOR,
        count=SchemaType.SYM_INT,
        scale=SchemaType.FLOAT,
        causal=SchemaType.BOOL,
        max_seqlen_q=SchemaType.SYM_INT,
        max_seqlen_k=SchemaType.SYM_INT,
        cu_seqlens_q=SchemaType.OPTIONAL_TENSOR,
        cu_seqlens_k=SchemaType.OPTIONAL_TENSOR,
        seqused_k=SchemaType.OPTIONAL_TENSOR,
        block_table=SchemaType.OPTIONAL_TENSOR,
        key_scales=SchemaType.OPTIONAL_TENSOR,
    ),
    planner_of(plan_select, key_selection_of),
    _fake_select,
)
