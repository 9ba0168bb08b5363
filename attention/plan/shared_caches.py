"""An append to a `k_cache` and a `v_cache` that share memory.

Latent attention does that on purpose: its values are the first columns of its keys. The append writes those
columns twice, which is right only if it writes the same both times. The pages of a pool may also hold
keys or values as its table says. Any other sharing is an error.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attention.plan.overlap import pages_between, share_an_element
from attention.plan.workload import Workload
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by an element's bytes


@dataclass(frozen=True)
class SharedCacheGuard:
    """Raises before an append writes values over keys.

    Where that would take a sync, it makes `cache_seqlens` bad instead, in the tensors that it returns.
    """

    overlaps: Callable[[int], bool]  # if v starts so many elements after k
    element_bytes: int
    has_strides_of_keys: bool  # v has the shape and strides of k's first columns
    quantises: bool
    checks_values: bool

    @classmethod
    def of(cls, target: Target, work: Workload, quantises: bool) -> "SharedCacheGuard":
        k, v = work.k, work.v
        dim, value_dim = work.dims
        return cls(
            overlaps=functools.lru_cache(functools.partial(share_an_element, k, v)),
            element_bytes=k.element_size(),
            has_strides_of_keys=value_dim <= dim and _strides(v) == _strides(k[..., :value_dim]),
            quantises=quantises,
            checks_values=target.checks_values,
        )

    def __call__(self, tensors: Tensors) -> Tensors:
        k, v = tensors["k"], tensors["v"]
        distance = (v.data_ptr() - k.data_ptr()) // self.element_bytes
        if not self.overlaps(distance):
            return tensors
        if "block_table" in tensors and pages_between(k, v):
            return tensors  # the table decides whether they clash, which indices.py checks
        if distance or not self.has_strides_of_keys:
            raise ValueError("k_cache and v_cache overlap, so v would overwrite k: pass separate caches")
        if "cos" in tensors:
            raise ValueError(
                "v_cache is the first columns of k_cache, so v would overwrite what rotary_cos rotates: "
                "rotate q and k before the call, or pass separate caches"
            )

        are_equal = self._are_both_writes_equal(tensors)
        if are_equal is None or (self.checks_values and are_equal):
            return tensors
        if v.shape == k.shape:
            raise ValueError("k_cache is v_cache, so v would overwrite k: pass separate caches")
        if self.checks_values:
            raise ValueError(
                "v_cache is the first columns of k_cache, so v must be k[..., :dim], with the same descale: "
                "or pass separate caches"
            )
        return tensors | {"cache_seqlens": _negative_unless(are_equal, tensors["cache_seqlens"])}

    def _are_both_writes_equal(self, tensors: Tensors) -> Tensor | None:
        """Compares the new values with the new keys' first columns. None if they are the same memory."""
        new_v = tensors["new_v"]
        pairs = [(tensors["new_k"][..., : new_v.shape[3]], new_v)]
        if self.quantises and ("k_descale" in tensors or "v_descale" in tensors):
            one = tensors["q"].new_ones((), dtype=torch.float32)
            pairs.append((tensors.get("k_descale", one), tensors.get("v_descale", one)))
        comparisons = [(_bits(a) == _bits(b)).all() for a, b in pairs if not _is_same_view(a, b)]
        return functools.reduce(torch.logical_and, comparisons) if comparisons else None


def _strides(x: Tensor) -> list[int]:
    """Returns the strides that matter: those of axes with several elements."""
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and _strides(a) == _strides(b)


def _bits(x: Tensor) -> Tensor:
    """Returns `x` as integers, so that a NaN equals itself."""
    return x.view(_BITS[x.element_size()])


def _negative_unless(condition: Tensor, lengths: Tensor) -> Tensor:
    """With a negative length, nothing is appended and the result is NaN. The planned stride is kept."""
    span = lengths.as_strided(((len(lengths) - 1) * lengths.stride(0) + 1,), (1,))
    return torch.where(condition, span, -1).as_strided(lengths.shape, lengths.stride())
