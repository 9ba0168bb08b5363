"""The attention kernels as PyTorch custom ops, with their shapes for tracing and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention.plan import backward, decode, forward
from attention.plan.append import Appender
from attention.problem import Problem, Rotary
from fused_softmax.runtime.dispatch import Op, define

_SCHEMA_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", Tensor | None: "Tensor?", Sequence[Tensor]: "Tensor[]"},
    **{int: "SymInt", float: "float", bool: "bool", str: "str"},
}


def _fields(record: type) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in record.__annotations__.items())


def _attention(*fields: Any) -> tuple[Tensor, ...]:
    problem = Problem(*fields)
    return tuple(forward.Forward(problem)(problem))


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    slots, queries, heads, _dim = q.shape
    rows = (q.new_empty((slots, heads, queries), dtype=torch.float32) for _ in range(3))
    return q.new_empty((slots, queries, heads, v.shape[3])), *rows


def _attention_backward(dout: Tensor, dlse: Tensor | None, record: str, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(backward.backward(Problem(*rest[4:]), forward.Attended(*rest[:4]), dout, dlse, record))


def _backward_shapes(dout: Tensor, dlse: Tensor | None, record: str, *rest: Any) -> tuple[Tensor, ...]:
    lse, problem = rest[1], Problem(*rest[4:])
    recorded = lse.new_empty(backward.recorded_shape(problem, record))
    delta = lse.new_empty(0 if problem.sink is None else lse.shape)
    return *(x.new_empty(x.shape) for x in problem[:3]), recorded, delta


def _cached_attention(num_splits: int, *fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    return decode.prepare(problem, num_splits)(problem)


def _append(new_k: Tensor, new_v: Tensor, *rest: Any) -> Tensor:
    problem, rotary = Problem(*rest[4:]), Rotary(*rest[:4])
    return Appender(problem, new_k, rotary)(problem, new_k, new_v, rotary)


def _append_shape(new_k: Tensor, new_v: Tensor, *rest: Any) -> Tensor:
    q = rest[4]
    return q.new_empty(0 if Rotary(*rest[:4]).cos is None else q.shape)


attention = Op("attention", _fields(Problem), _attention, _attention_shapes, results=4)
attention_backward = define(
    "attention_backward",
    f"Tensor dout, Tensor? dlse, str record, {_fields(forward.Attended)}, {_fields(Problem)}",
    5,
    _attention_backward,
    _backward_shapes,
)
cached_attention = Op(
    "cached_attention",
    f"int num_splits, {_fields(Problem)}",
    _cached_attention,
    lambda num_splits, *fields: _attention_shapes(*fields)[:2],
    results=2,
)
append = Op(
    "append",
    f"Tensor new_k, Tensor new_v, {_fields(Rotary)}, "
    + _fields(Problem).replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v"),
    _append,
    _append_shape,
)
merge = define(
    "merge",
    "Tensor outs, Tensor lses",
    2,
    lambda outs, lses: decode.merge(outs, lses, outs.dtype),
    lambda outs, lses: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
)
