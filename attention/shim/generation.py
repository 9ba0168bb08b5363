"""The state that flash-attn's `MHA` generates with."""

from dataclasses import dataclass, field

from torch import Tensor

__all__ = ["InferenceParams"]


@dataclass
class InferenceParams:
    """The layers' KV caches, and how much of them is filled. The caller advances the lengths."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0  # the tokens that are cached
    batch_size_offset: int = 0  # the caches' row of the batch's first sequence
    key_value_memory_dict: dict[int, Tensor] = field(default_factory=dict)  # by `layer_idx`
    lengths_per_sample: Tensor | None = None  # int32 (batch,), in place of `seqlen_offset` after the prompt

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Starts a new batch in the same caches."""
        self.max_seqlen = max_seqlen
        self.max_batch_size = max_batch_size
        self.seqlen_offset = 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()
