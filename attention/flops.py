"""The custom ops' formulas for PyTorch's `FlopCounterMode`. Importing this registers them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attention import ops, weight_ops
from attention.calls import key_selection_of
from attention.problem import Problem, batch_size, max_named_keys, problem_of, resolved
from fused_softmax.runtime.pytorch.op import Op
from fused_softmax.torch_internals import has_values


def _count_scores(problem: Problem) -> int:
    """Counts as PyTorch does: masked scores too, and without values every packed sequence as the longest."""
    lengths = problem.lengths
    heads = problem.q.shape[2]
    if problem.mask.indices is not None:
        tokens = problem.q.shape[0] * problem.q.shape[1]
        return heads * tokens * max_named_keys(problem, problem.mask.indices)
    cu_seqlens_q, cu_seqlens_k = lengths.cu_seqlens_q, lengths.cu_seqlens_k
    if cu_seqlens_q is not None and cu_seqlens_k is not None and has_values(cu_seqlens_q):
        return heads * int((cu_seqlens_q.diff().long() * cu_seqlens_k.diff()).sum())
    return heads * batch_size(problem.q, lengths) * lengths.max_seqlen_q * lengths.max_seqlen_k


def _flops(op: Op, *values: Any, out_val: Tensor | None = None) -> int:
    problem = problem_of(op.named(values))
    dim = problem.k.shape[3]
    value_dim = problem.v.shape[3]
    if op is ops.attention_backward:
        products_per_score = 3 * dim + 2 * value_dim  # for S, dQ and dK, and for dP and dV
    elif op is ops.attention_jvp:
        products_per_score = 3 * (dim + value_dim)  # a tangent takes two products
    elif op is ops.attention_hvp:
        products_per_score = 7 * dim + 3 * value_dim  # for S, S', dQ' and dK', and for dP, dP' and dV'
    else:
        products_per_score = dim + value_dim  # for S and for O
    return 2 * products_per_score * _count_scores(problem)


@register_flop_formula(torch.ops.fused_softmax.select_keys, get_raw=True)
def _selection_flops(*values: Any, out_val: Tensor | None = None) -> int:
    problem = resolved(key_selection_of(ops.select_keys.named(values)).problem)
    return 2 * (problem.k.shape[3] + 1) * _count_scores(problem)  # for q . k, and for the head's weight


def _weights_flops(op: Op, *values: Any, out_val: Tensor | None = None) -> int:
    """Counts the products of PyTorch's formula, and not the passes that recompute S."""
    problem = resolved(problem_of(op.named(values)))
    products = 2 if op is weight_ops.weights_backward else 1  # dQ and dK, or S
    return 2 * products * problem.k.shape[3] * _count_scores(problem)


for _op in weight_ops.WEIGHT_OPS:
    register_flop_formula(getattr(torch.ops.fused_softmax, _op.name), get_raw=True)(
        partial(_weights_flops, _op)
    )
for _op in (*ops.ATTENTION_OPS, *ops.TANGENT_OPS):
    register_flop_formula(getattr(torch.ops.fused_softmax, _op.name), get_raw=True)(partial(_flops, _op))
