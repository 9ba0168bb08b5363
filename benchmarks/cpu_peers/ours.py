"""Our public functions."""

from functools import partial

import torch

import fused_softmax
from attention import flash_attn_func
from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.side_process import Prepared


def attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    """Like the peers, we are given K and V with each head's rows together."""
    q = problem.tensors(dtype)[0]
    k, v = (x.transpose(1, 2) for x in problem.tensors_by_head(dtype)[1:])
    return Prepared(partial(flash_attn_func, q, k, v, causal=problem.causal))


def softmax(problem: Softmax, dtype: torch.dtype) -> Prepared:
    return Prepared(partial(fused_softmax.softmax, problem.logits(dtype), -1))
