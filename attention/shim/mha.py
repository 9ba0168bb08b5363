"""flash-attn's `MHA`: the projections around attention. Its weights have flash-attn's names and shapes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention.api.arguments import Window
from attention.api.kvcache import flash_attn_with_kvcache
from attention.shim.generation import InferenceParams
from attention.shim.inner_attention import (
    CrossAttention,
    FlashCrossAttention,
    FlashSelfAttention,
    SelfAttention,
)
from attention.shim.rotary_layer import RotaryEmbedding

__all__ = ["MHA", "get_alibi_slopes"]

_ALIBI_EXPONENT = 8  # the ALiBi paper's slopes fall to 2^-8
_CONVOLVED_TOKENS = 3  # by `dwconv`: a token, and the two before it


def get_alibi_slopes(nheads: int) -> list[float]:
    """Returns the ALiBi paper's slopes. Heads beyond a power of two get those that lie between the others."""
    regular = 1 << (nheads.bit_length() - 1)
    steps = [head + 1.0 for head in range(regular)] + [head + 0.5 for head in range(nheads - regular)]
    return [2 ** (-_ALIBI_EXPONENT * step / regular) for step in steps]


class MHA(nn.Module):
    """Multi-head self-attention or cross-attention, with flash-attn's arguments.

    Our kernels run whatever `use_flash_attn` is. As in flash-attn, it decides what the module takes: if True,
    packed sequences, ALiBi and a window; if False, `key_padding_mask`. `fused_bias_fc` changes no result, and
    has no effect.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Window = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        self.head_dim = embed_dim // num_heads
        self.cross_attn = cross_attn
        self.causal = causal
        self.layer_idx = layer_idx
        self.dwconv = dwconv
        self.rotary_emb_dim = rotary_emb_dim
        self.use_flash_attn = use_flash_attn
        self.return_residual = return_residual
        self.checkpointing = checkpointing
        if embed_dim % num_heads or num_heads % self.num_heads_kv:
            raise ValueError("embed_dim must be a multiple of num_heads, and that of num_heads_kv")
        if not use_flash_attn and (use_alibi or tuple(window_size) != (-1, -1)):
            raise ValueError("use_alibi and window_size need use_flash_attn=True")
        if cross_attn and rotary_emb_dim > 0:
            raise ValueError("cross_attn goes with no rotary embedding: pass rotary_emb_dim=0")

        if rotary_emb_dim > 0:
            self.rotary_emb = RotaryEmbedding(
                rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base, device
            )
        linear = partial(nn.Linear, embed_dim, device=device, dtype=dtype)
        kv_dim = 2 * self.num_heads_kv * self.head_dim
        if cross_attn:
            self.Wq = linear(embed_dim, bias=qkv_proj_bias)
            self.Wkv = linear(kv_dim, bias=qkv_proj_bias)
        else:
            self.Wqkv = linear(embed_dim + kv_dim, bias=qkv_proj_bias)
        if dwconv and self._stacks_qkv:
            self.dwconv_qkv = _depthwise(embed_dim + kv_dim, device, dtype)
        elif dwconv:
            self.dwconv_q = _depthwise(embed_dim, device, dtype)
            self.dwconv_kv = _depthwise(kv_dim, device, dtype)

        options: dict[str, Any] = dict(causal=causal, softmax_scale=softmax_scale, attention_dropout=dropout)
        if use_flash_attn:
            slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
            options.update(alibi_slopes=slopes, window_size=window_size)
        self.inner_attn = (FlashSelfAttention if use_flash_attn else SelfAttention)(**options)
        self.inner_cross_attn = (FlashCrossAttention if use_flash_attn else CrossAttention)(**options)
        self.out_proj = linear(embed_dim, bias=out_proj_bias)

    @property
    def _stacks_qkv(self) -> bool:
        """Whether q, k and v have one shape, and so stay in one tensor."""
        return not self.cross_attn and self.num_heads_kv == self.num_heads

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Returns an empty KV cache: (batch_size, max_seqlen, 2, kv_heads, head_dim)."""
        shape = batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim
        return self.out_proj.weight.new_empty(shape, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: InferenceParams | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the output, or `(output, x)` with `return_residual`.

        Args:
            x: (batch, seq, embed_dim), or with `cu_seqlens` (total, embed_dim).
            x_kv: In cross-attention, what the keys and values are made from. None means x.
            key_padding_mask: (batch, keys). True keeps a key.
            cu_seqlens, max_seqlen: The boundaries of packed sequences, and their max length.
            mixer_subset: In cross-attention, an index of the tokens of x that become queries.
            inference_params: The KV caches. The new keys and values are appended to this layer's.
            **kwargs: For the inner module, such as `causal` or `cu_seqlens_k`.
        """
        if not self.cross_attn and (x_kv is not None or mixer_subset is not None):
            raise ValueError("x_kv and mixer_subset need cross_attn=True")
        if self.use_flash_attn and key_padding_mask is not None:
            raise ValueError("key_padding_mask needs use_flash_attn=False: or unpad x, and pass cu_seqlens")
        if cu_seqlens is not None and (not self.use_flash_attn or self.dwconv or self.rotary_emb_dim > 0):
            raise ValueError("cu_seqlens needs use_flash_attn=True, and neither dwconv nor rotary_emb_dim")
        if self.use_flash_attn:
            lengths: dict[str, Any] = dict(cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)
        else:
            lengths = dict(key_padding_mask=key_padding_mask)

        if inference_params is not None:
            if self.dwconv or kwargs or key_padding_mask is not None or cu_seqlens is not None:
                raise ValueError("inference_params goes with no dwconv, mask, cu_seqlens or further keyword")
            context = self._attend_to_cache(*self._q_and_kv(x, x_kv, mixer_subset), inference_params)
        elif self._stacks_qkv:
            qkv = self._qkv(x)
            if self.rotary_emb_dim > 0:
                qkv = self.rotary_emb(qkv)
            context = self._attend(self.inner_attn, qkv, **lengths, **kwargs)
        else:
            q, kv = self._q_and_kv(x, x_kv, mixer_subset)
            if self.rotary_emb_dim > 0:
                q, kv = self.rotary_emb(q, kv)
            context = self._attend(self.inner_cross_attn, q, kv, **lengths, **kwargs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out

    def _qkv(self, x: Tensor) -> Tensor:
        qkv = self.Wqkv(x)
        if self.dwconv:
            qkv = _convolved(self.dwconv_qkv, qkv)
        return qkv.unflatten(-1, (3, -1, self.head_dim))

    def _q_and_kv(self, x: Tensor, x_kv: Tensor | None, mixer_subset: Any) -> tuple[Tensor, Tensor]:
        if self.cross_attn:
            q = self.Wq(x if mixer_subset is None else x[:, mixer_subset])
            kv = self.Wkv(x if x_kv is None else x_kv)
        else:
            q, kv = self.Wqkv(x).tensor_split([self.embed_dim], -1)
        if self.dwconv:
            q = _convolved(self.dwconv_q, q)
            kv = _convolved(self.dwconv_kv, kv)
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    def _attend(self, inner: nn.Module, *tensors: Tensor, **keywords: Any) -> Tensor:
        if self.checkpointing:
            return checkpoint(inner, *tensors, use_reentrant=False, **keywords)
        return inner(*tensors, **keywords)

    def _attend_to_cache(self, q: Tensor, kv: Tensor, state: InferenceParams) -> Tensor:
        if self.layer_idx is None:
            raise ValueError("inference_params needs to know the layer: pass layer_idx to the constructor")
        caches = state.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(
                state.max_batch_size, state.max_seqlen, kv.dtype
            )
        cache = caches[self.layer_idx][state.batch_size_offset :]

        cached: int | Tensor = state.seqlen_offset
        if state.seqlen_offset > 0 and state.lengths_per_sample is not None:
            cached = state.lengths_per_sample[: len(q)]
        if self.rotary_emb_dim > 0:
            q, kv = self.rotary_emb(q, kv, seqlen_offset=cached, max_seqlen=state.max_seqlen)
        options = self.inner_cross_attn.options()
        if options.pop("dropout_p") > 0:
            raise ValueError("inference_params goes with no dropout: call eval()")
        options.pop("deterministic", None)  # it is about the backward pass
        k_cache, v_cache = cache.unbind(2)
        k, v = kv.unbind(2)
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=cached, **options)


def _depthwise(channels: int, device: torch.device | str | None, dtype: torch.dtype | None) -> nn.Conv1d:
    reach = _CONVOLVED_TOKENS - 1
    return nn.Conv1d(
        channels, channels, _CONVOLVED_TOKENS, padding=reach, groups=channels, device=device, dtype=dtype
    )


def _convolved(convolution: nn.Conv1d, x: Tensor) -> Tensor:
    """Convolves (batch, seq, channels) along seq. The padding makes it causal, once the end is cut off."""
    return convolution(x.mT)[..., : x.shape[1]].mT.contiguous()
