"""Attention's cases for `python -m fused_softmax tune`."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attention import reference
from attention.api.flash import flash_attn_func, flash_attn_varlen_func
from attention.api.kvcache import flash_attn_with_kvcache
from attention.plan import backends
from attention.plan.gpu.tiles import KernelCase, Storage
from attention.plan.protocols import Program
from fused_softmax.runtime.spec import Spec, dtype_name
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.case import Case, require_accurate

_DIMS = (64, 128, 256)
_SHORTER = 77  # by this the last sequence falls short, so that it ends inside a tile


class _Sizes(NamedTuple):
    batch: int
    keys: int
    kv_heads: int


_TINY = _Sizes(batch=2, keys=300, kv_heads=1)  # for the emulator
_TRAINING = _Sizes(batch=2, keys=8192, kv_heads=8)
_DECODE = _Sizes(batch=32, keys=8192, kv_heads=8)


def cases(dtype: torch.dtype) -> Iterator[Case]:
    for dim in _DIMS:
        for program, storage, causal in itertools.product(
            (Program.FORWARD, Program.BACKWARD), (Storage.DENSE, Storage.PACKED), (False, True)
        ):
            yield AttentionCase(program, dtype, dim, storage, causal)
        yield AttentionCase(Program.DECODE, dtype, dim, Storage.CACHED, causal=False)


@dataclass(frozen=True)
class AttentionCase(Case):
    """One entry of a tuning table, and the call that is timed for it."""

    program: Program
    dtype: torch.dtype
    dim: int
    storage: Storage
    causal: bool

    @property
    def name(self) -> str:
        return self._kernel_case.name

    def candidates(self, gpu: Gpu) -> dict[str, Spec]:
        return dict(backends.candidates(gpu, self._kernel_case))

    def checked_call(self, device: torch.device, tiny: bool) -> Callable[[], object]:
        """Returns the call to time, once its last KV head of the last sequence has matched the reference."""
        batch, keys, kv_heads = self._sizes(tiny)
        heads = kv_heads * (4 if self.program is Program.DECODE else 2)
        last_length = keys if self.storage is Storage.DENSE else keys - _SHORTER
        q, dout = torch.randn(2, batch, self._queries(keys), heads, self.dim, dtype=self.dtype, device=device)
        k, v = torch.randn(2, batch, keys, kv_heads, self.dim, dtype=self.dtype, device=device)

        def last(x: Tensor) -> Tensor:
            return x[-1:, :last_length, -x.shape[2] // kv_heads :]

        def formula(dtype: torch.dtype) -> tuple[Tensor, ...]:
            def attend(*qkv: Tensor) -> Tensor:
                return reference.attention(*qkv, causal=self.causal, dtype=dtype)[0]

            return self._call(attend, *(last(x).to(dtype) for x in (dout, q, k, v)))()

        ours = self._call(self._public_function(k, last_length), dout, q, k, v)
        allowed_ratio = 3 if self.program is Program.BACKWARD else 2  # of our error to PyTorch's, as promised
        results = zip(map(last, ours()), formula(torch.float64), formula(self.dtype), strict=True)
        for number, (result, exact, in_dtype) in enumerate(results):
            require_accurate(f"result {number}", result, exact, in_dtype, allowed_ratio)
        return ours

    @property
    def _kernel_case(self) -> KernelCase:
        variant = self.storage.variant(dtype_name(self.dtype))
        return KernelCase(self.program, variant, (self.dim, self.dim), self.causal)

    def _sizes(self, tiny: bool) -> _Sizes:
        if tiny:
            return _TINY
        return _DECODE if self.program is Program.DECODE else _TRAINING

    def _queries(self, keys: int) -> int:
        """A dense batch cannot have one shorter sequence, so all of its sequences have fewer queries."""
        if self.program is Program.DECODE:
            return 1
        return keys - _SHORTER if self.storage is Storage.DENSE else keys

    def _public_function(self, k: Tensor, last_length: int) -> Callable[..., Tensor]:
        """Returns a function of dense q, k and v, which calls the API for this case's storage."""
        if self.storage is Storage.DENSE:
            return partial(flash_attn_func, causal=self.causal)
        batch, keys = k.shape[:2]
        lengths = torch.tensor([0, *[keys] * (batch - 1), last_length], dtype=torch.int32, device=k.device)
        if self.storage is Storage.CACHED:
            return partial(flash_attn_with_kvcache, cache_seqlens=lengths[1:])
        edges = lengths.cumsum(0).int()

        def packed(*qkv: Tensor) -> Tensor:
            q, k, v = (x.flatten(0, 1) for x in qkv)
            out = flash_attn_varlen_func(q, k, v, edges, edges, keys, keys, causal=self.causal)
            return out.view_as(qkv[0])

        return packed

    def _call(
        self, attend: Callable[..., Tensor], dout: Tensor, *qkv: Tensor
    ) -> Callable[[], tuple[Tensor, ...]]:
        """Returns a function that runs this case's program alone: the forward pass, or the backward."""
        if self.program is not Program.BACKWARD:
            return lambda: (attend(*qkv),)
        leaves = [x.detach().requires_grad_() for x in qkv]
        return partial(torch.autograd.grad, attend(*leaves), leaves, dout, retain_graph=True)
