"""`flash_attn.bert_padding`: between a padded batch and packed tokens. This is PyTorch's own indexing."""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Returns `input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `input[indices]`, and `input`."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Returns `first_axis_dim` rows, which are `values` at `indices` and 0 elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: returns (batch, seqlen, ...), with 0 for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, seq, ...) `hidden_states` that either (batch, seq) mask keeps.

    Returns the tokens, their indices in the flattened batch, `cu_seqlens`, the max length, and `seqused`,
    which counts only the tokens of `attention_mask`.
    """
    is_kept = attention_mask.bool()
    seqused = is_kept.sum(-1, dtype=torch.int32)
    if unused_mask is not None:
        is_kept = is_kept | unused_mask.bool()
    return *_packed(hidden_states, is_kept, is_kept.sum(-1)), seqused


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, without `seqused`, for rows that hold several sequences end to end.

    Each row of the (batch, seq) `attention_mask_in_length` lists its sequences' lengths, and then zeros.
    """
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def _packed(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if is_kept.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"the mask must be hidden_states' (batch, seq) = {tuple(hidden_states.shape[:2])}, "
            f"not {tuple(is_kept.shape)}"
        )
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = F.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), torch.sym_int(lengths.max().item())
