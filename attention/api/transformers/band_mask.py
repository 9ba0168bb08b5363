"""A lazy causal or sliding-window mask, which a model passes from its mask function to its attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention.api.transformers.lazy_mask import LazyMask
from attention.api.transformers.packing import Packing, sequences_of
from attention.options import UNBOUNDED
from attention.reference import ahead_of_diagonal, in_band


class Band(NamedTuple):
    """How many keys a query sees before and after its diagonal, inclusive. Causal is `right=0`."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED


class BandMask(LazyMask):
    """A (batch, 1, queries, keys) mask that is a band, with any padding or packed sequences."""

    empty: Tensor  # on the mask's device. torch.compile cannot trace a subclass that holds no tensor
    # Set if the batch may hold packed sequences that this mask lets see each other.
    packing: Packing | None = None
    band: Band
    padding: Tensor | None  # (batch, 1, 1, keys), True for tokens
    lengths: Tensor | None  # int32 (batch,): how much of a static cache is in use
    cu_seqlens: Tensor | None  # int32: the offsets of packed sequences in the flattened batch

    def __init__(
        self,
        shape: Any,
        dtype: torch.dtype,
        empty: Tensor,
        band: Band,
        padding: Tensor | None = None,
        lengths: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> None:
        self.empty = empty
        self.band = band
        self.padding = padding
        self.lengths = lengths
        self.cu_seqlens = cu_seqlens

    def keeps(self) -> Tensor:
        batch, _, queries, keys = self.shape
        length = keys if self.lengths is None else self.lengths.view(-1, 1, 1, 1)
        keeps = in_band(ahead_of_diagonal(queries, keys, length, self.device), *self.band)
        keeps = keeps & (torch.arange(keys, device=self.device) < length)
        if self.padding is not None:
            keeps = keeps & self.padding
        if self.cu_seqlens is not None:
            sequences = sequences_of(self.cu_seqlens, batch, keys)[:, None, None]
            keeps = keeps & (sequences == sequences.mT)
        return keeps

    def _kept_by_slice(self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> int:
        """How many queries are left, if they are the last, with which the band is aligned. Otherwise 0."""
        size = self.shape[dim]
        queries = self.shape[2]
        if not all(isinstance(x, int | None) for x in (size, queries, start, end)):  # a compiler's symbols
            return 0
        kept = range(size)[start:end:step]
        if len(kept) == size:
            return queries
        keeps_last_queries = dim in (2, -2) and step == 1 and kept.stop == size
        return len(kept) if keeps_last_queries and self.cu_seqlens is None else 0

    def _derived(self, queries: int, dtype: torch.dtype, device: torch.device) -> "BandMask":
        """The same mask for its last `queries`, in `dtype` and on `device`."""
        shape = (*self.shape[:2], queries, self.shape[3])
        tensors = (self.padding, self.lengths, self.cu_seqlens)
        moved = (None if tensor is None else tensor.to(device) for tensor in tensors)
        mask = BandMask(shape, dtype, self.empty.to(device), self.band, *moved)
        mask.packing = self.packing if queries == self.shape[2] else None
        return mask

    def _after(self, func: Any, *args: Any, **kwargs: Any) -> "BandMask | None":
        """The result of an operation on this mask, if that is still a band."""
        aten = torch.ops.aten
        queries = self.shape[2]
        if func in (aten.detach.default, aten.alias.default):  # checkpointing asks for this
            return self._derived(queries, self.dtype, self.device)
        if func is aten.slice.Tensor:  # Gemma 4 slices the mask for its last layers
            kept = self._kept_by_slice(*args, **kwargs)
            return self._derived(kept, self.dtype, self.device) if kept else None
        if func is aten._to_copy.default:  # a `device_map` moves the mask for each layer
            dtype = kwargs.get("dtype") or self.dtype
            device = kwargs.get("device") or self.device
            # A copy on the same device is for the model to change.
            if device != self.device and dtype.is_floating_point:
                return self._derived(queries, dtype, device)
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"BandMask({tuple(self.shape)}, {self.band})"

    # torch.compile needs these two. On a GPU, generation with a static cache compiles the model.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ("padding", "lengths", "cu_seqlens") if getattr(self, name) is not None]
        return ["empty", *names], (self.dtype, self.band)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "BandMask":
        dtype, band = context
        optional = (tensors.get(name) for name in ("padding", "lengths", "cu_seqlens"))
        return BandMask(shape, dtype, tensors["empty"], band, *optional)
