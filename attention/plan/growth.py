"""Lets one plan serve a KV cache that grows, so that a decode step neither validates nor plans.

A planner is shown the key length rounded up to a power of two, and chooses its threads and splits for that.
The kernels get the true shapes and strides at each launch. So a plan does not depend on which length came
first, and neither do a result's bits.
"""

from collections.abc import Hashable
from math import gcd

from torch import Tensor

from attention import options
from attention.options import MAX_LENGTH, UNBOUNDED
from attention.problem import Problem, active_options
from fused_softmax.runtime.pytorch.dispatch import Growth
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES

MAX_STEP_QUERIES = 32  # with more, a call is a prefill, whose order of tiles suits its exact length

_MASKS = (options.ATTN_MASK.name, options.KEY_MASK.name)
# With only these, no check and no kernel's argument follows from the key length, but for the tensors' shapes
# and strides. A call with any other option gets a plan for its own length.
_INDEPENDENT_OF_LENGTH = {
    *(options.ATTN_MASK, options.KEY_MASK, options.ATTENTION_CHUNK),
    *(options.SOFTCAP, options.ALIBI_SLOPES, options.SINK, options.TOKEN_SINK),
    *(options.CACHE_SEQLENS, options.CACHE_LEFTPAD, options.CACHE_BATCH_IDX),
    *(options.Q_DESCALE, options.K_DESCALE, options.V_DESCALE),
}


def may_grow(problem: Problem) -> bool:
    """Whether one plan can serve all the calls that have this one's `_summary`."""
    mask = problem.mask
    if mask.top_left and mask.right != UNBOUNDED:  # `resolved` aligns the diagonal by the length
        return False
    if problem.q.shape[1] > MAX_STEP_QUERIES or _rounded_up(problem.k.shape[1]) > MAX_LENGTH:
        return False
    return all(option in _INDEPENDENT_OF_LENGTH for option, _ in active_options(problem))


def grown(problem: Problem) -> Problem:
    """Returns a problem of meta tensors with as many keys as its plan may get."""
    keys = _rounded_up(problem.k.shape[1])

    def lengthened(x: Tensor) -> Tensor:
        slots, _, heads, dim = x.shape
        return x.as_strided((slots, keys, heads, dim), x.stride())

    return problem._replace(k=lengthened(problem.k), v=lengthened(problem.v))


def growing_tensors(problem: Problem) -> tuple[str, ...]:
    """Returns the names of the problem's tensors that have an axis of keys."""
    return "k", "v", *(name for name in _MASKS if getattr(problem.mask, name) is not None)


def _rounded_up(keys: int) -> int:
    return 1 << (keys - 1).bit_length() if keys else 0


def cache_summary(layouts: tuple[int, ...]) -> tuple[int, ...]:
    """Returns all that validation and planners read of k's shape and strides, and then v's: `layouts`.

    Of the strides, a `HeadAccess` asks whether rows are contiguous, how aligned they are, and whether any is
    repeated. The CPU asks whether a head's keys lie together. Equal strides may mean latent heads.
    """
    slots, keys, heads, dim, k0, k1, k2, k3, v_slots, v_keys, v_heads, v_dim, v0, v1, v2, v3 = layouts
    return (
        _rounded_up(keys), slots, heads, dim,
        v_keys == keys, v_slots, v_heads, v_dim,
        k3, gcd(k0, k1, k2, VECTOR_BYTES), not (k0 and k1 and k2),
        v3, gcd(v0, v1, v2, VECTOR_BYTES), not (v0 and v1 and v2),
        k2 > k1, k0 == v0 and k1 == v1 and k2 == v2,
    )  # fmt: skip


def layouts_of(k: Tensor, v: Tensor, heads_first: bool = False) -> tuple[int, ...]:
    """Returns the shape and the strides of k, and then those of v, each with the tokens before the heads."""
    k0, k1, k2, k3 = k.shape
    k4, k5, k6, k7 = k.stride()
    v0, v1, v2, v3 = v.shape
    v4, v5, v6, v7 = v.stride()
    if heads_first:
        return k0, k2, k1, k3, k4, k6, k5, k7, v0, v2, v1, v3, v4, v6, v5, v7
    return k0, k1, k2, k3, k4, k5, k6, k7, v0, v1, v2, v3, v4, v5, v6, v7


def mask_summary(mask: Tensor, keys: int) -> Hashable:
    """Returns all that validation reads of a mask's shape. Kernels take any strides of a mask."""
    batch, heads, queries, columns = mask.shape
    return batch, heads, queries, columns == keys, columns == 1


def _summary(tensors: Tensors) -> Hashable:
    k = tensors["k"]
    masks = [mask_summary(tensors[name], k.shape[1]) for name in _MASKS if name in tensors]
    return cache_summary(layouts_of(k, tensors["v"])), *masks


KEY_GROWTH = Growth(tensors=("k", "v", *_MASKS), scalars=(options.MAX_SEQLEN_K.name,), summary=_summary)
