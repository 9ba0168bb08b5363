"""The custom ops' rules for `torch.func.vmap`, `FlopCounterMode` and DTensors. Importing registers them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attention import ops
from attention.options import Descales
from attention.problem import Problem, batch_size, problem_of
from fused_softmax.axes import Axes, Axis, Label
from fused_softmax.runtime.pytorch.batching import Batch, register_vmap
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.runtime.pytorch.sharding import on_shards
from fused_softmax.torch_internals import has_values

# Where each tensor has its batch and its heads.
_TOKENS: Axes = (Axis.BATCH, None, Axis.HEAD, None)
_ROWS: Axes = (Axis.BATCH, Axis.HEAD, None)
_SCORES: Axes = (Axis.BATCH, Axis.HEAD, None, None)
_AXES: dict[str, Axes] = {
    **dict.fromkeys(("q", "k", "v", "new_k", "new_v", "out", "dout"), _TOKENS),
    **dict.fromkeys(("lse", "shift", "normaliser", "dlse"), _ROWS),
    **dict.fromkeys(("attn_mask", "key_mask", "blocks"), _SCORES),
    **dict.fromkeys(("cache_seqlens", "cache_leftpad", "cache_batch_idx"), (Axis.BATCH,)),
    **dict.fromkeys(("seqused_q", "seqused_k"), (Axis.BATCH,)),
    **dict.fromkeys(("alibi_slopes", *Descales._fields), (Axis.BATCH, Axis.HEAD)),
    "sink": (Axis.HEAD,),
    "block_table": (Axis.BATCH, None),
    "outs": (None, *_TOKENS),
    "lses": (None, *_ROWS),
}
_BROADCASTING = ("attn_mask", "key_mask", "blocks", "alibi_slopes", *Descales._fields)


def _axes(op: Op, arguments: dict[str, Any]) -> dict[str, Axes]:
    """`_AXES` for one call, without the batch where a tensor is not divided by sequence."""
    if op is ops.merge:
        return _AXES
    q, table, slots = arguments["q"], arguments["block_table"], arguments["cache_batch_idx"]
    pooled = [] if table is None and slots is None else ["k", "v"] + ["block_table"] * (slots is not None)
    has_spare_slots = slots is None and (arguments["k"] if table is None else table).shape[0] != q.shape[0]
    is_packed = arguments["cu_seqlens_q"] is not None or arguments["cu_seqlens_k_new"] is not None
    if is_packed or has_spare_slots or (pooled and op.mutated):
        pooled = list(_AXES)
    return _AXES | {name: tuple(None if x is Axis.BATCH else x for x in _AXES[name]) for name in pooled}


def _sharded(op: Op, arguments: dict[str, Any]) -> Any:
    axes = _axes(op, arguments)
    if op is ops.merge:
        return on_shards(op, arguments, axes, [_TOKENS, _ROWS])
    offsets: dict[Label, str] = {Axis.HEAD: "first_head"}
    if Axis.BATCH in axes["q"]:
        offsets[Axis.BATCH] = "first_batch"
    if op is ops.attention_backward:  # only for the probabilities: autograd calls it on the shards
        return on_shards(op, arguments, axes, [_TOKENS] * 3 + [_SCORES], offsets)
    return on_shards(op, arguments, axes, [_TOKENS, _ROWS, _ROWS, _ROWS], offsets)


def _mapped(batch: Batch) -> Any:
    """The mapped dimension joins the batch, unless something depends on a sequence's number."""
    arguments, tensors = batch.arguments, {}
    if batch.op is ops.merge:
        tensors = {name: batch.stacked(name).movedim(0, 1) for name in arguments}
        results = batch.call({name: x.flatten(1, 2) for name, x in tensors.items()})
        return tuple(x.unflatten(0, tensors["outs"].shape[1:3]) for x in results)
    axes, sizes = _axes(batch.op, arguments), batch.stacked("q").shape[:2]
    numbered = arguments["seed"] is not None or arguments["score_mod"] or arguments["mask_mod"]
    if numbered or batch.op.mutated or Axis.BATCH not in axes["k"]:
        return batch.one_by_one()
    for name in batch.op.tensors_in(arguments):
        x, is_recorded = batch.stacked(name), name == "attn_mask" and arguments.get("record")
        is_shared = name == "sink" or (name in _BROADCASTING and x.shape[1] == 1 and not is_recorded)
        if name in batch.mapped or not is_shared:
            if name == "sink" or x.shape[1] != sizes[1]:
                return batch.one_by_one()
            tensors[name] = x.flatten(0, 1)
    # What the backward was not asked for is an empty vector.
    return tuple(x.unflatten(0, sizes) if x.dim() > 1 else x.expand(sizes[0], 0) for x in batch.call(tensors))


def _scores(problem: Problem) -> int:
    """As PyTorch counts them: masked ones too, and without values the longest packed sequences."""
    lengths, heads = problem.lengths, problem.q.shape[2]
    edges: list[Any] = [lengths.cu_seqlens_q, lengths.cu_seqlens_k]
    if edges[0] is not None and edges[1] is not None and has_values(edges[0]):
        return heads * int((edges[0].diff().long() * edges[1].diff()).sum())
    return heads * batch_size(problem.q, lengths) * lengths.max_seqlen_q * lengths.max_seqlen_k


def _flops(op: Op, *values: Any, out_val: Tensor | None = None) -> int:
    problem = problem_of(op.named(values))
    along_keys, along_values = (3, 2) if op is ops.attention_backward else (1, 1)  # the matrix products
    return 2 * _scores(problem) * (along_keys * problem.k.shape[3] + along_values * problem.v.shape[3])


def _refuse_batched_gradients(*_: Any) -> None:
    raise NotImplementedError("attention takes neither is_grads_batched nor vectorize: use torch.func.jacrev")


torch.library.impl("fused_softmax::attention_backward", "Batched", _refuse_batched_gradients)
for _op in (
    ops.attention,
    ops.attend,
    ops.attention_backward,
    ops.inference,
    ops.inference_with_append,
    ops.merge,
):
    _op.register_dtensor_rule(_sharded)
    register_vmap(_op, _mapped)
    if _op is not ops.merge:
        register_flop_formula(getattr(torch.ops.fused_softmax, _op.name), get_raw=True)(partial(_flops, _op))
