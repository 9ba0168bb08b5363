"""An append to a `k_cache` and a `v_cache` that share memory.

Latent attention does that on purpose: its values are the first columns of its keys. The append writes those
columns twice, which is right only if it writes the same both times. The pages of a pool may also hold
keys or values as its table says. Any other sharing is an error.
"""

import functools

import torch
from torch import Tensor

from attention.plan.common import Planner, Step
from attention.plan.overlap import pages_between, share_an_element
from fused_softmax.runtime.spec import Tensors

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_OTHER_VALUES = (
    "v_cache is the first columns of k_cache, so v must be k[..., :dim], with the same descale: "
    "or pass separate caches"
)


def guard_shared_caches(planner: Planner) -> Step:
    """The step raises an error before anything is written, or on a GPU may make `cache_seqlens` bad."""
    k, v = planner.k, planner.v
    element_bytes = k.element_size()
    overlap = functools.lru_cache(functools.partial(share_an_element, k, v))
    is_like_first_columns = v.shape[3] <= k.shape[3] and _strides(v) == _strides(k[..., : v.shape[3]])
    quantises = planner.tensors["new_k"].dtype != k.dtype

    def guard(tensors: Tensors) -> Tensors:
        distance = (tensors["v"].data_ptr() - tensors["k"].data_ptr()) // element_bytes
        if not overlap(distance):
            return tensors
        if "block_table" in tensors and pages_between(tensors["k"], tensors["v"]):
            return tensors  # the table decides whether they clash, which plan/indices.py checks
        if distance or not is_like_first_columns:
            raise ValueError("k_cache and v_cache overlap, so v would overwrite k: pass separate caches")
        if "cos" in tensors:
            raise ValueError(
                "v_cache is the first columns of k_cache, so v would overwrite what rotary_cos rotates: "
                "rotate q and k before the call, or pass separate caches"
            )
        pairs = [(tensors["new_k"][..., : v.shape[3]], tensors["new_v"])]
        if quantises and ("k_descale" in tensors or "v_descale" in tensors):
            one = tensors["q"].new_ones((), dtype=torch.float32)
            pairs.append((tensors.get("k_descale", one), tensors.get("v_descale", one)))
        unknown = [(a, b) for a, b in pairs if not _is_same_view(a, b)]
        if not unknown:
            return tensors
        are_equal = functools.reduce(torch.logical_and, [(_bits(a) == _bits(b)).all() for a, b in unknown])
        if planner.reads_values and are_equal:
            return tensors
        if v.shape == k.shape:
            raise ValueError("k_cache is v_cache, so v would overwrite k: pass separate caches")
        if planner.reads_values:
            raise ValueError(_OTHER_VALUES)
        return tensors | {"cache_seqlens": _negative_unless(are_equal, tensors["cache_seqlens"])}

    return guard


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
