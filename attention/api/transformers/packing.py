"""Packed sequences, which a model tells apart by their `position_ids`."""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# True while a model runs that was called without `position_ids`.
_numbers_its_tokens = ContextVar("numbers_its_tokens", default=False)


def watch_positions(model: Any) -> None:
    """Notes in each call whether the model got `position_ids`. Those that it makes itself never restart.

    Attention cannot tell them apart from the caller's, except by their values, which costs a host sync.
    """
    if not getattr(model, "_fused_softmax_watches_positions", False):
        model._fused_softmax_watches_positions = True
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, always_call=True)


def _before_forward(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        # Any positional argument after the tokens may be the positions.
        _numbers_its_tokens.set(len(arguments) <= 1 and options.get("position_ids") is None)


def _after_forward(model: Any, arguments: tuple[Any, ...], result: Any) -> None:
    if not torch.compiler.is_compiling():
        _numbers_its_tokens.set(False)


def positions_may_restart() -> bool:
    return torch.compiler.is_compiling() or not _numbers_its_tokens.get()


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at a tensor's values: not while a graph is being compiled or captured."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def cu_seqlens_of(sequences: Tensor) -> Tensor:
    """From each token's sequence number, (batch, tokens), to the offsets in the flattened batch. It syncs."""
    starts = F.pad(sequences.diff() != 0, (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()


def sequences_of(cu_seqlens: Tensor, batch: int, tokens: int) -> Tensor:
    """From the offsets in the flattened batch to each token's sequence number, (batch, tokens)."""
    flattened = torch.arange(batch * tokens, device=cu_seqlens.device).view(batch, tokens)
    return torch.bucketize(flattened, cu_seqlens, right=True, out_int32=True)


def memo_of(mask: Tensor) -> dict[str, Any]:
    """What one layer has found out for the later ones. A mask's views and copies share it."""
    return vars(mask).setdefault("memo", {})


def unmasked_sequences(mask: Any, positions: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Each token's sequence number, if the batch is packed and transformers has not masked it so.

    It does not when there is a cache, even an empty one. As in its flash attention, a sequence then starts
    wherever the positions return to their lowest. Outside a graph this also returns the offsets, at the
    cost of one host sync for all the layers.
    """
    if positions is None or positions.dim() != 2 or positions.shape[1] != mask.shape[2]:
        return None, None
    if not is_readable(positions):
        return _restarting(positions, mask.shape[0]), None
    memo = memo_of(mask)
    if "sequences" not in memo:
        memo["sequences"] = _restarting(positions, mask.shape[0])
        memo["cu_seqlens"] = cu_seqlens_of(memo["sequences"])
    if len(memo["cu_seqlens"]) == mask.shape[0] + 1:  # each row is one sequence
        return None, None
    return memo["sequences"].to(mask.device), memo["cu_seqlens"].to(mask.device)


def _restarting(positions: Tensor, batch: int) -> Tensor:
    starts = (positions == positions.amin(1, keepdim=True))[:, 1:]
    return F.pad(starts, (1, 0)).cumsum(1, dtype=torch.int32).expand(batch, -1)
