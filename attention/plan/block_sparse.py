"""Turns a table of blocks into lists of the kernel's own tiles, on the device and without a sync."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.plan.workload import Side, Workload
from attention.problem import EMPTY, FULL


@dataclass(frozen=True)
class BlockLists:
    """Lists the tiles that each tile of a kernel's outer loop must visit. A tile is `queries` by `keys`."""

    work: Workload
    queries: int
    keys: int
    outer: Side

    def __call__(self, blocks: Tensor) -> Tensor:
        """Returns (batch, heads, outer tiles, 1 + inner tiles): a count, then each 2 * tile + is_partial.

        With keys in the outer loop, heads are KV heads, and a list has the query tiles of one head of the
        group after another.
        """
        work = self.work
        mask = work.problem.mask
        flags = torch.stack([blocks != EMPTY, blocks != FULL])
        flags = _any_in_tile(flags.mT, mask.block_queries, self.queries, work.q.shape[1]).mT
        flags = _any_in_tile(flags, mask.block_keys, self.keys, work.capacity)
        if self.outer is Side.KEYS:
            flags = flags.expand(-1, -1, max(flags.shape[2], work.group), -1, -1)
            flags = flags.unflatten(2, (-1, work.group)).flatten(3, 4).mT
        visited, partial = flags
        order = visited.argsort(dim=-1, descending=True, stable=True)
        return torch.cat([visited.sum(-1, keepdim=True), 2 * order + partial.gather(-1, order)], -1).int()


def _any_in_tile(flags: Tensor, block: int, tile: int, length: int) -> Tensor:
    """Turns the last dimension's flag per block into one per tile: whether any block that it meets is set."""
    if tile % block == 0:  # as a survey's cells do. They are many, and the sums below take 8 bytes for each
        blocks_per_tile = tile // block
        padded = F.pad(flags, (0, -flags.shape[-1] % blocks_per_tile))
        return padded.unflatten(-1, (-1, blocks_per_tile)).any(-1)
    starts = torch.arange(0, length, tile, device=flags.device)
    first_blocks = starts // block
    if block % tile == 0:
        return flags[..., first_blocks]
    stop_blocks = ((starts + tile).clamp_max(length) + block - 1) // block
    set_before = F.pad(flags.cumsum(-1), (1, 0))
    return set_before[..., stop_blocks] > set_before[..., first_blocks]
