"""Packed sequences, which a model tells apart by their `position_ids`."""

import inspect
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing:
    """What is known of one call's packed sequences. Its masks carry this to every layer."""

    def __init__(self, positions: Tensor | None = None) -> None:
        self.positions = positions  # the caller's, for layers that do not hand theirs to attention
        self.found: tuple[Tensor, Tensor] | None = None  # the sequence numbers and the offsets


# The arguments of the model that is running, by name, or None if they are unknown.
_given: ContextVar[dict[str, Any] | None] = ContextVar("given", default=None)


def watch_positions(model: Any) -> None:
    """Notes in each call whether the model got `position_ids`. Those that it makes itself never restart.

    Attention cannot tell them apart from the caller's, except by their values, which costs a host sync.
    """
    if not getattr(model, "_fused_softmax_watches_positions", False):
        model._fused_softmax_watches_positions = True
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, always_call=True)


def _before_forward(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    if len(arguments) <= 1:
        _given.set(options)
        return
    names = list(inspect.signature(model.forward).parameters)
    if "position_ids" in names:
        _given.set(dict(zip(names, arguments, strict=False)) | options)
    else:  # a wrapper of `forward` may hide its names
        _given.set(None)


def _after_forward(model: Any, arguments: tuple[Any, ...], result: Any) -> None:
    if not torch.compiler.is_compiling():
        _given.set(None)


def running_arguments() -> dict[str, Any] | None:
    """The arguments of the model that is running, by name, or None if they are unknown."""
    return None if torch.compiler.is_compiling() else _given.get()


def possible_packing() -> Packing | None:
    """None if the running model was called without `position_ids`, so that its batch cannot be packed."""
    given = running_arguments()
    if given is None:
        return Packing()
    positions = given.get("position_ids")
    return None if positions is None else Packing(positions)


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


def restarting_sequences(positions: Tensor | None, batch: int, tokens: int) -> Tensor | None:
    """Each token's sequence number, (batch, tokens), or None unless `positions` has one for each token.

    As in transformers' flash attention, a sequence starts wherever the positions return to their lowest.
    """
    if positions is None or positions.dim() != 2 or positions.shape[1] != tokens:
        return None
    starts = (positions == positions.amin(1, keepdim=True))[:, 1:]
    return F.pad(starts, (1, 0)).cumsum(1, dtype=torch.int32).expand(batch, -1)


def unmasked_sequences(mask: Any, positions: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Each token's sequence number, if the batch is packed and transformers has not masked it so.

    It does not when there is a cache, even an empty one. Outside a graph this also returns the offsets, at
    the cost of one host sync for all the layers.
    """
    packing = mask.packing
    batch, _, tokens, _ = mask.shape
    if torch.compiler.is_compiling() or packing.found is None:
        sequences = restarting_sequences(packing.positions if positions is None else positions, batch, tokens)
        if sequences is None:
            return None, None
        if not is_readable(sequences):
            return sequences.to(mask.device), None
        packing.found = sequences, cu_seqlens_of(sequences)
    sequences, cu_seqlens = packing.found
    if len(cu_seqlens) == batch + 1:  # each row is one sequence
        return None, None
    return sequences.to(mask.device), cu_seqlens.to(mask.device)
