"""Turns a table of blocks into lists of the kernel's own tiles, on the device and without a sync."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.kernels.cpu.specs import CpuSpec
from attention.kernels.gpu.specs import BackwardSpec, CudaSpec
from attention.problem import EMPTY, FULL, LARGEST_TILE, Problem


def block_lists_of(blocks: Tensor, problem: Problem, spec: CpuSpec | CudaSpec) -> Tensor:
    """(batch, heads, outer tiles, 1 + inner tiles): a count, then each 2 * tile + is_partial.

    A GPU's backward has keys in its outer loop. Heads are then key heads, and a list has the query tiles of
    one head of the group after another.
    """
    flags = torch.stack([blocks != EMPTY, blocks != FULL])
    queries = LARGEST_TILE if isinstance(spec, CpuSpec) else spec.queries  # a task's, which has two tiles
    flags = _any_in_tile(flags.mT, problem.mask.block_queries, queries, problem.q.shape[1]).mT
    flags = _any_in_tile(flags, problem.mask.block_keys, spec.keys, problem.k.shape[1])
    if isinstance(spec, BackwardSpec):
        group = problem.q.shape[2] // problem.k.shape[2]
        flags = flags.expand(-1, -1, max(flags.shape[2], group), -1, -1).unflatten(2, (-1, group))
        flags = flags.flatten(3, 4).mT
    visited, partial = flags
    order = visited.argsort(dim=-1, descending=True, stable=True)
    return torch.cat([visited.sum(-1, keepdim=True), 2 * order + partial.gather(-1, order)], -1).int()


def _any_in_tile(flags: Tensor, block: int, tile: int, length: int) -> Tensor:
    """Along the last dimension: from a flag for each block to one for each tile."""
    starts = torch.arange(0, length, tile, device=flags.device)
    if block % tile == 0:
        return flags[..., starts // block]
    before = F.pad(flags.cumsum(-1), (1, 0))
    return (
        before[..., ((starts + tile).clamp_max(length) + block - 1) // block] > before[..., starts // block]
    )
