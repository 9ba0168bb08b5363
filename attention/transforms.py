"""The custom ops' rules for `torch.func.vmap` and DTensors. Importing this registers them.

Both divide a call by sequence or by head. An optional tensor's descriptor says which axes those are.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention import ops, weight_ops
from attention.descriptors import Dimension
from attention.effects import ADDRESSING, DESCALES, Effect
from attention.options import (
    ATTN_MASK,
    BLOCK_TABLE,
    DWEIGHTS,
    FIRST_BATCH,
    FIRST_HEAD,
    HEAD_TANGENTS,
    HVP_TOTALS,
    OPTIONAL_TANGENTS,
    QUERY_POSITIONS,
    ROTARY_SEQLENS,
)
from attention.problem import OPTIONAL_TENSORS, Problem, has_only, problem_of
from fused_softmax.axes import Axes, Axis, Label
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.sharding import on_shards

_DIVIDED_BY = {
    Dimension.BATCH: Axis.BATCH,
    Dimension.SLOTS: Axis.BATCH,
    Dimension.SEQUENCES: Axis.BATCH,
    Dimension.HEADS: Axis.HEAD,
    Dimension.KV_HEADS: Axis.HEAD,
}
_TOKENS: Axes = (Axis.BATCH, None, Axis.HEAD, None)  # like q
_ROWS: Axes = (Axis.BATCH, Axis.HEAD, None)  # like the LSE
_SCORES: Axes = (Axis.BATCH, Axis.HEAD, None, None)
_AXES: dict[str, Axes] = {
    **dict.fromkeys(("q", "k", "v", "new_k", "new_v", "out", "dout", *HEAD_TANGENTS), _TOKENS),
    **dict.fromkeys(("lse", "shift", "normaliser", "dlse", *HVP_TOTALS), _ROWS),
    "all_positions": (None,),
    **{
        tensor.name: tuple(map(_DIVIDED_BY.get, tensor.axes))
        for tensor in (*OPTIONAL_TENSORS, *OPTIONAL_TANGENTS, ROTARY_SEQLENS, QUERY_POSITIONS, DWEIGHTS)
    },
}
_BROADCASTING = {tensor.name for tensor in (*OPTIONAL_TENSORS, *OPTIONAL_TANGENTS) if tensor.broadcasts}

# With only these, a sequence's result does not depend on its index in the batch.
_INDEPENDENT_OF_INDEX = (
    ADDRESSING
    | DESCALES
    | {Effect.GATHER, Effect.BAND, Effect.BLOCK_SPARSITY}
    | {Effect.SOFTCAP, Effect.BIAS, Effect.MASK_TENSOR, Effect.SINK}
)


def _axes(op: Op, problem: Problem) -> dict[str, Axes]:
    """Returns `_AXES` for one call: a tensor that cannot be divided by sequence has no batch axis."""
    axes = dict(_AXES)
    for name in _needed_by_all_sequences(op, problem):
        axes[name] = tuple(None if axis is Axis.BATCH else axis for axis in axes[name])
    return axes


def _needed_by_all_sequences(op: Op, problem: Problem) -> list[str]:
    lengths = problem.lengths
    if lengths.cu_seqlens_q is not None or lengths.cu_seqlens_k_new is not None:
        return list(_AXES)  # packed
    if lengths.cache_batch_idx is not None:
        pooled = ["k", "v", BLOCK_TABLE.name]
    else:
        slots = problem.k if lengths.block_table is None else lengths.block_table
        if slots.shape[0] != problem.q.shape[0]:
            return list(_AXES)  # the cache has spare slots, so its shards would not match q's
        pooled = [] if lengths.block_table is None else ["k", "v"]
    if pooled and op.mutated:
        return list(_AXES)  # each copy of the pool must get every sequence's append
    return pooled


def _attention_on_dtensors(op: Op, arguments: dict[str, Any]) -> Any:
    if op is ops.attention_backward:  # only for the probabilities: autograd calls it on the shards
        return _on_shards([_TOKENS, _TOKENS, _TOKENS, _SCORES], op, arguments)
    return _on_shards([_TOKENS, _ROWS, _ROWS, _ROWS, _ROWS], op, arguments)


def _on_shards(result_axes: Sequence[Axes], op: Op, arguments: dict[str, Any]) -> Any:
    axes = _axes(op, problem_of(arguments))
    offsets: dict[Label, str] = {Axis.HEAD: FIRST_HEAD.name}
    if Axis.BATCH in axes["q"]:
        offsets[Axis.BATCH] = FIRST_BATCH.name
    return on_shards(op, arguments, axes, result_axes, offsets)


def _merge_on_dtensors(op: Op, arguments: dict[str, Any]) -> Any:
    axes = {"outs": (None, *_TOKENS), "lses": (None, *_ROWS)}
    return on_shards(op, arguments, axes, [_TOKENS, _ROWS])


def _select_on_dtensors(op: Op, arguments: dict[str, Any]) -> Any:
    """A score sums over the heads, so only sequences that have slots of their own are divided."""
    is_dense = all(arguments[name] is None for name in ("cu_seqlens_q", "cu_seqlens_k", "block_table"))
    batch = Axis.BATCH if is_dense else None
    axes = {name: (batch, *[None] * (x.dim() - 1)) for name, x in op.tensors_in(arguments).items()}
    return on_shards(op, arguments, axes, [axes["q"]])


def _mapped_attention(batch: Batch) -> Any:
    """Makes one call in which the mapped dimension has joined the batch, or else a call for each entry."""
    tensors = _joined_with_batch(batch)
    if tensors is None:
        return batch.one_by_one()
    sizes = batch.stacked("q").shape[:2]
    # What the backward was not asked for is an empty vector.
    return tuple(x.unflatten(0, sizes) if x.dim() > 1 else x.expand(sizes[0], 0) for x in batch.call(tensors))


def _joined_with_batch(batch: Batch) -> dict[str, Tensor] | None:
    """Returns the tensors that change when the mapped dimension joins the batch, or None if it cannot."""
    problem = problem_of(batch.arguments)
    axes = _axes(batch.op, problem)
    if batch.op.mutated or Axis.BATCH not in axes["k"] or not has_only(problem, _INDEPENDENT_OF_INDEX):
        return None
    if "1" in batch.arguments.get("learned", ""):  # each call needs its own sums for the learned tensors
        return None

    sequences = batch.stacked("q").shape[1]
    joined = {}
    for name in batch.op.tensors_in(batch.arguments):
        x = batch.stacked(name)
        has_batch = Axis.BATCH in axes[name]
        # Each call needs its own gradient of the mask, even if they share the mask.
        is_recorded = name == ATTN_MASK.name and bool(batch.arguments.get("record"))
        is_broadcast = name in _BROADCASTING and x.shape[1] == 1 and not is_recorded
        if name not in batch.mapped and (is_broadcast or not has_batch):
            continue
        if not has_batch or x.shape[1] != sequences:
            return None
        joined[name] = x.flatten(0, 1)
    return joined


def _mapped_merge(batch: Batch) -> Any:
    outs = batch.stacked("outs").movedim(0, 1)  # (parts, mapped, batch, ...)
    lses = batch.stacked("lses").movedim(0, 1)
    results = batch.call({"outs": outs.flatten(1, 2), "lses": lses.flatten(1, 2)})
    return tuple(x.unflatten(0, outs.shape[1:3]) for x in results)


def _refuse_batched_gradients(*_: Any) -> None:
    raise NotImplementedError("attention takes neither is_grads_batched nor vectorize: use torch.func.jacrev")


for _op in (ops.attention_backward, *ops.TANGENT_OPS):
    torch.library.impl(f"fused_softmax::{_op.name}", "Batched", _refuse_batched_gradients)
for _op in ops.TANGENT_OPS:  # they meet no DTensor, since autograd calls them on the shards
    register_vmap(_op, _mapped_attention)
register_vmap(ops.without_third_derivative, lambda batch: batch.call(batch.mapped))
for _op in ops.ATTENTION_OPS:
    _op.register_dtensor_rule(_attention_on_dtensors)
    register_vmap(_op, _mapped_attention)
torch.library.impl("fused_softmax::attention_weights_backward", "Batched", _refuse_batched_gradients)
for _op in weight_ops.WEIGHT_OPS:
    register_vmap(_op, _mapped_attention)
weight_ops.weights.register_dtensor_rule(partial(_on_shards, [_SCORES, _ROWS, _ROWS, _ROWS]))
weight_ops.statistics.register_dtensor_rule(partial(_on_shards, [_ROWS, _ROWS, _ROWS, _ROWS]))
ops.merge.register_dtensor_rule(_merge_on_dtensors)
register_vmap(ops.merge, _mapped_merge)
ops.select_keys.register_dtensor_rule(_select_on_dtensors)
register_vmap(ops.select_keys, Batch.one_by_one)
