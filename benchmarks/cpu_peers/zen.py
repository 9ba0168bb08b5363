"""zentorch's attention: the operator that its `torch.compile` back end puts in place of PyTorch's."""

from functools import partial

import torch
import zentorch  # noqa: F401 (it registers the operator)

from benchmarks.cpu_peers.problems import Attention
from benchmarks.side_process import Prepared


def attention(problem: Attention, dtype: torch.dtype) -> Prepared:
    sdpa = torch.ops.zentorch.zentorch_sdpa.default
    run = partial(sdpa, *problem.tensors_by_head(dtype), is_causal=problem.causal)
    return Prepared(run, lambda out_and_lse: out_and_lse[0].transpose(1, 2))
