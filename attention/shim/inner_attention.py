"""flash-attn's attention modules that have no weights. All four run our kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from attention.api import checks
from attention.api.arguments import Window
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.stacked import flash_attn_kvpacked_func, flash_attn_qkvpacked_func, unpack

__all__ = ["CrossAttention", "FlashCrossAttention", "FlashSelfAttention", "SelfAttention"]


class _Attention(nn.Module):
    """The options that all four have. `causal` in a call overrides the module's."""

    def __init__(
        self, causal: bool = False, softmax_scale: float | None = None, attention_dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.causal = causal
        self.softmax_scale = softmax_scale
        self.drop = nn.Dropout(attention_dropout)  # only its `p` is used

    def options(self, causal: bool | None = None) -> dict[str, Any]:
        """Returns the keywords of `flash_attn_func`."""
        return dict(
            causal=self.causal if causal is None else causal,
            softmax_scale=self.softmax_scale,
            dropout_p=self.drop.p if self.training else 0.0,
        )


class SelfAttention(_Attention):
    """Attention within (batch, seq, 3, heads, dim). In a (batch, seq) `key_padding_mask`, True keeps."""

    def forward(
        self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        mask = None if key_padding_mask is None else key_padding_mask[:, None, None].bool()
        return flash_attn_qkvpacked_func(qkv, attn_mask=mask, **self.options(causal))


class CrossAttention(_Attention):
    """Attention from q to (batch, keys, 2, kv_heads, dim). In a (batch, keys) `key_padding_mask`, True keeps.

    With a mask, the causal diagonal ends at as many keys as the mask keeps.
    """

    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        k, v = unpack("kv", kv, 2, checks.DENSE)
        options = self.options(causal)
        if key_padding_mask is None:
            return flash_attn_func(q, k, v, **options)
        mask = key_padding_mask[:, None, None].bool()
        if options["causal"]:  # that diagonal is never after the kernel's, which ends at the last key
            diagonals = torch.arange(-q.shape[1], 0, device=q.device)[:, None] + mask.sum(-1, keepdim=True)
            mask = mask & (torch.arange(k.shape[1], device=q.device) <= diagonals)
        return flash_attn_func(q, k, v, attn_mask=mask, **options)


class _FlashAttention(_Attention):
    """Adds the options that only flash-attn's fused modules have."""

    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: Window = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self.window_size = window_size
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)
        self.deterministic = deterministic

    def options(self, causal: bool | None = None) -> dict[str, Any]:
        own = dict(
            window_size=self.window_size, alibi_slopes=self.alibi_slopes, deterministic=self.deterministic
        )
        return super().options(causal) | own


class FlashSelfAttention(_FlashAttention):
    """Attention within (batch, seq, 3, heads, dim), or with `cu_seqlens` (total, 3, heads, dim)."""

    def forward(
        self,
        qkv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> Tensor:
        if cu_seqlens is None:
            return flash_attn_qkvpacked_func(qkv, **self.options(causal))
        q, k, v = unpack("qkv", qkv, 3, checks.PACKED)
        lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
        return flash_attn_varlen_func(q, k, v, *lengths, **self.options(causal))


class FlashCrossAttention(_FlashAttention):
    """Attention from q to (batch, keys, 2, kv_heads, dim), or with `cu_seqlens` (total, 2, kv_heads, dim)."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,  # flash-attn has this and the next the other way round here
        window_size: Window = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | None = None,
    ) -> Tensor:
        if cu_seqlens is None:
            return flash_attn_kvpacked_func(q, kv, **self.options(causal))
        k, v = unpack("kv", kv, 2, checks.PACKED)
        lengths = cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k
        return flash_attn_varlen_func(q, k, v, *lengths, **self.options(causal))
