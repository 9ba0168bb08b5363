"""Packed sequences, which a model tells apart by their `position_ids`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cu_seqlens_of(sequences: Tensor) -> Tensor:
    """From each token's sequence number, (batch, tokens), to the offsets in the flattened batch."""
    starts = F.pad(sequences.diff() != 0, (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def unmasked_sequences(mask: Any, positions: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Each token's sequence number, if the batch is packed and transformers has not masked it so.

    It does not when there is a cache, even an empty one. As in its flash attention, a sequence then starts
    wherever the positions return to their lowest. Outside a compiled graph this also returns the offsets.
    Both cost a sync, so the mask keeps them for the later layers.
    """
    if positions is None or positions.dim() != 2 or positions.shape[1] != mask.shape[2]:
        return None, None
    if not torch.compiler.is_compiling() and getattr(mask, "seen", (None,))[0] is positions:
        return mask.seen[1]
    starts = (positions == positions.amin(1, keepdim=True))[:, 1:]
    sequences = F.pad(starts, (1, 0)).cumsum(1, dtype=torch.int32).expand(mask.shape[0], -1)
    if torch.compiler.is_compiling():
        return sequences, None
    mask.seen = positions, (sequences, cu_seqlens_of(sequences)) if starts.any() else (None, None)
    return mask.seen[1]
