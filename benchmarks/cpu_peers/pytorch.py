"""PyTorch's eager operations."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.side_process import Prepared


def attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    q, k, v = problem.tensors_by_head(dtype)
    run = partial(F.scaled_dot_product_attention, q, k, v, is_causal=problem.causal)
    return Prepared(run, lambda out: out.transpose(1, 2))


def softmax(problem: Softmax, dtype: torch.dtype) -> Prepared:
    return Prepared(partial(torch.softmax, problem.logits(dtype), -1))
