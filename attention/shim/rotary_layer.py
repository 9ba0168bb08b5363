"""flash-attn's module for the rotary embedding.

Models subclass it, and read or replace its private members, so those have flash-attn's names too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from attention.shim.rotary import apply_rotary_emb, apply_rotary_emb_kv_, apply_rotary_emb_qkv_

__all__ = ["RotaryEmbedding"]

_XPOS_GAMMA = 0.4  # of "A Length-Extrapolatable Transformer": it keeps the lowest pair's decay above 0


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` elements of each head of q and k, in place, and keeps the tables for that.

    Pair `i` turns by `base ** (-2 * i / dim)` per position. With `scale_base`, q and k are also scaled as in
    xPos. `pos_idx_in_fp32` is from flash-attn 2.7 and before, and must be True.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            raise ValueError("pos_idx_in_fp32 must be True: positions are always counted in float32")
        self.dim = dim
        self.base = float(base)
        self.interleaved = interleaved
        self.scale_base = scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None
        if scale_base is not None:
            scale = (self._pair_fractions(device) + _XPOS_GAMMA) / (1 + _XPOS_GAMMA)
        self.register_buffer("scale", scale, persistent=False)

        self._seq_len_cached = 0
        self._cos_cached: Any = None  # each is a tensor from the first call on
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None  # these two only with xPos
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns qkv, or `(q, kv)` if `kv` is given and the first argument is q.

        The shapes are those of `apply_rotary_emb_qkv_` and `apply_rotary_emb_kv_`. If `seqlen_offset` is a
        tensor, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so pass max_seqlen to size the tables")

        q_tables = self._cos_cached, self._sin_cached
        k_tables = q_tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *q_tables, self.interleaved, inplace=True, seqlen_offsets=seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        """Returns `2 * i / dim` for each pair `i`."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._pair_fractions(device)).reciprocal()

    def _has_tables(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> bool:
        cos = self._cos_cached
        if cos is None or seqlen > self._seq_len_cached or (cos.device, cos.dtype) != (device, dtype):
            return False
        return not (self.training and cos.is_inference())  # autograd cannot save such a tensor

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """Makes tables of at least `seqlen` positions, unless it has them."""
        if self._has_tables(seqlen, device, dtype):
            return
        self._seq_len_cached = seqlen
        frequencies = self.inv_freq
        if frequencies.dtype != torch.float32:  # converting the module has rounded them
            frequencies = self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            factors = self.scale.to(positions.device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached = (cos / factors).to(dtype)
            self._sin_k_cached = (sin / factors).to(dtype)
            cos, sin = cos * factors, sin * factors
        self._cos_cached = cos.to(dtype)
        self._sin_cached = sin.to(dtype)
