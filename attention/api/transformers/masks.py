"""The transformers mask function. It recognises causal and window masks by tracing; others stay dense."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils as patterns

from attention.api.transformers.band_mask import Band, BandMask
from attention.api.transformers.packing import (
    cu_seqlens_of,
    is_readable,
    possible_packing,
    restarting_sequences,
)
from attention.mods.tracing import trace
from attention.options import UNBOUNDED

# A padded query may see no key. Its output is then 0 under a band, and the mean of all values under `eager`'s
# additive mask. These models carry that output on to real tokens, so with padding they get `eager`'s mask.
_READ_PADDED_OUTPUTS = ("blt_local_encoder", "recurrent_gemma")
# Their indexer takes all padding to be on the left. Otherwise it shows a query the padding and later tokens.
_NEED_LEFT_PADDING = ("kolibri1_1",)
# They take their mask for a boolean one. With an additive one they give NaN, under `eager` too.
_NEED_BOOLEAN_MASK = ("nemotron_asr_streaming_encoder",)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = patterns.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor:
    """A `BandMask` or a dense mask. Key `j` is at position `j + kv_offset`, query `i` at `i + q_offset`."""
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    family = getattr(options.get("config"), "model_type", None)
    if family in _NEED_LEFT_PADDING and attention_mask is not None:
        _check_left_padding(family, attention_mask, q_offset + q_length)
    if family in _NEED_BOOLEAN_MASK:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
        return patterns.sdpa_mask(*sizes, mask_function, attention_mask, local_size, **options)

    shape = (batch_size, 1, q_length, kv_length)
    empty = torch.empty(0, device=device)
    band, sequences = _recognise(mask_function, local_size, empty.device)
    if band is not None and sequences is not None:
        if is_readable(sequences):
            return BandMask(shape, dtype, empty, band, cu_seqlens=cu_seqlens_of(sequences))
        # While a graph is captured, transformers takes every batch for packed.
        if possible_packing():
            band = None
    if family in _READ_PADDED_OUTPUTS and _padding(attention_mask, kv_length, kv_offset) is not None:
        band = None
    is_whole = (
        attention_mask is None
        and not isinstance(q_offset, Tensor)
        and q_offset == 0
        and q_length == kv_length
    )
    packing = possible_packing() if is_whole and q_length > 1 else None
    in_use = q_offset + q_length - kv_offset  # the keys up to the last query
    if band is None or (isinstance(in_use, Tensor) and 0 < band.right < UNBOUNDED):
        is_causal = "allow_is_bidirectional_skip" not in options
        documents = restarting_sequences(packing.positions, batch_size, q_length) if packing else None
        if is_causal and documents is not None:  # here, since a `device_map` would lose the mask's `packing`
            apart = patterns.packed_sequence_mask_function(documents.to(device))
            mask_function = patterns.and_masks(mask_function, apart)
            packing = None
        options |= {"allow_is_bidirectional_skip": False, "local_size": local_size, "device": device}
        mask = patterns.eager_mask(*sizes, mask_function, attention_mask, dtype, **options)
        mask.packing = packing
        return mask

    lengths = None
    if not isinstance(in_use, Tensor):
        band = _moved_left(band, kv_length - in_use)
    elif band.right == 0:
        lengths = in_use.int().expand(batch_size)
    mask = BandMask(shape, dtype, empty, band, _padding(attention_mask, kv_length, kv_offset), lengths)
    mask.packing = packing
    return mask


def _check_left_padding(family: str, is_token: Tensor, tokens: int | Tensor) -> None:
    if is_readable(is_token) and (is_token[:, :tokens].int().diff() < 0).any():
        raise ValueError(
            f"attention_mask has padding after a token, and {family}'s indexer would then choose the wrong "
            "keys: pad on the left, with padding_side='left'"
        )


def _moved_left(band: Band, unused: int) -> Band:
    """Returns the band for a cache whose last keys are unused. Our diagonal ends at the very last key."""
    if unused == 0:  # under torch.compile this 0 may be a symbol, which a mask's band cannot hold
        return band
    left = band.left if band.left == UNBOUNDED else band.left + unused
    right = band.right if band.right == UNBOUNDED else band.right - unused
    return Band(left, right)


def _recognise(
    function: Callable[..., Any], window: int | None, device: torch.device
) -> tuple[Band | None, Tensor | None]:
    """The mask's band, or None if it has none, and for packed sequences each token's sequence number."""
    if function is patterns.causal_mask_function or function is patterns.bidirectional_mask_function:
        return Band(right=0 if function is patterns.causal_mask_function else UNBOUNDED), None
    if torch.compiler.is_compiling():
        return None, None
    captured: list[Tensor] = []
    try:
        program = trace("mask_mod", function, device, captured)
    except (NotImplementedError, TypeError, ValueError, IndexError):  # a dense mask can still express it
        return None, None
    band, sequences = _known_programs(window).get(program, (None, None))
    return band, None if sequences is None else captured[sequences]


@functools.cache
def _known_programs(window: int | None) -> dict[str, tuple[Band, int | None]]:
    """Each one's band, and which of its captured tensors has the sequence numbers."""
    bands = {patterns.causal_mask_function: Band(right=0), patterns.bidirectional_mask_function: Band()}
    if window:
        bands[patterns.sliding_window_causal_mask_function(window)] = Band(window - 1, 0)
        bands[patterns.sliding_window_bidirectional_mask_function(window)] = Band(window, window)
    positions, sequences = torch.zeros(2, 1, 1, dtype=torch.int64, device="cpu")
    apart = patterns.packed_sequence_mask_function(sequences)
    known = {}
    for pattern, band in bands.items():
        within = patterns.remap_positions_for_packed_sequence(pattern, positions)
        # The order differs between versions of transformers.
        for function in (pattern, patterns.and_masks(within, apart), patterns.and_masks(apart, within)):
            captured: list[Tensor] = []
            program = trace("mask_mod", function, torch.device("cpu"), captured)
            known[program] = band, next((n for n, x in enumerate(captured) if x is sequences), None)
    return known


def _padding(is_token: Tensor | None, keys: int, offset: int) -> Tensor | None:
    """The key padding mask, or None if there is no padding.

    Looking costs one host sync, as under `sdpa`, and spares every layer the slower kernels that read a mask.
    """
    if is_token is None:
        return None
    if is_readable(is_token) and is_token.shape[1] >= offset + keys and is_token.all():
        return None
    return F.pad(is_token, (-offset, offset + keys - is_token.shape[1]))[:, None, None].bool()
