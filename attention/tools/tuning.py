"""Attention's cases for `python -m fused_softmax tune`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attention import reference
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache
from attention.kernels.variant import Variant
from attention.plan import tiles
from fused_softmax.runtime.spec import Spec, dtype_name
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.case import Case, require_accurate

_TOKENS = 8192
_SHORTER = 77  # by this the last sequence falls short, so that it ends inside a tile


def cases(dtype: torch.dtype) -> Iterator[Case]:
    for dim in (64, 128, 256):
        for program, storage, causal in itertools.product(
            ("forward", "backward"), ("dense", "packed"), (False, True)
        ):
            yield AttentionCase(program, dtype, dim, storage, causal)
        yield AttentionCase("decode", dtype, dim, "cached", False)


@dataclass(frozen=True)
class AttentionCase(Case):
    program: str
    dtype: torch.dtype
    dim: int
    storage: str
    causal: bool

    @property
    def name(self) -> str:
        return tiles.case_name(self.program, self._variant, (self.dim, self.dim), self.causal)

    def candidates(self, gpu: Gpu) -> dict[str, Spec]:
        return dict(tiles.candidates(self.program, self._variant, (self.dim, self.dim), gpu))

    def checked_call(self, device: torch.device, tiny: bool) -> Callable[[], object]:
        """The reference takes the last key head of the last sequence."""
        decodes = self.program == "decode"
        batch, keys, kv_heads = (2, 300, 1) if tiny else (32 if decodes else 2, _TOKENS, 8)
        group, length = 4 if decodes else 2, keys if self.storage == "dense" else keys - _SHORTER
        queries = 1 if decodes else keys - _SHORTER if self.storage == "dense" else keys
        q, dout = torch.randn(2, batch, queries, kv_heads * group, self.dim, dtype=self.dtype, device=device)
        k, v = torch.randn(2, batch, keys, kv_heads, self.dim, dtype=self.dtype, device=device)

        def last(x: Tensor) -> Tensor:
            return x[-1:, :length, -x.shape[2] // kv_heads :]

        def formula(dtype: torch.dtype) -> tuple[Tensor, ...]:
            def attend(*qkv: Tensor) -> Tensor:
                return reference.attention(*qkv, causal=self.causal, dtype=dtype)[0]

            return self._call(attend, *(last(x).to(dtype) for x in (dout, q, k, v)))()

        ours = self._call(self._public_function(k, length), dout, q, k, v)
        factor = 3 if self.program == "backward" else 2
        results = zip(map(last, ours()), formula(torch.float64), formula(self.dtype), strict=True)
        for number, (result, exact, plain) in enumerate(results):
            require_accurate(f"result {number}", result, exact, plain, factor)
        return ours

    @property
    def _variant(self) -> Variant:
        return Variant(dtype_name(self.dtype), tiles.TUNED_STORAGE[self.storage])

    def _public_function(self, k: Tensor, last_length: int) -> Callable[..., Tensor]:
        batch, keys = k.shape[:2]
        lengths = torch.tensor([0, *[keys] * (batch - 1), last_length], dtype=torch.int32, device=k.device)
        if self.storage == "cached":
            return partial(flash_attn_with_kvcache, cache_seqlens=lengths[1:])
        if self.storage == "dense":
            return partial(flash_attn_func, causal=self.causal)
        edges = lengths.cumsum(0).int()

        def packed(*qkv: Tensor) -> Tensor:
            q, k, v = (x.flatten(0, 1) for x in qkv)
            return flash_attn_varlen_func(q, k, v, edges, edges, keys, keys, causal=self.causal).view_as(
                qkv[0]
            )

        return packed

    def _call(
        self, attend: Callable[..., Tensor], dout: Tensor, *qkv: Tensor
    ) -> Callable[[], tuple[Tensor, ...]]:
        if self.program != "backward":
            return lambda: (attend(*qkv),)
        leaves = [x.detach().requires_grad_() for x in qkv]
        return partial(torch.autograd.grad, attend(*leaves), leaves, dout, retain_graph=True)
