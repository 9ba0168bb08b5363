"""One attention call, after validation."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

MAX_HEAD_DIM = 256
MAX_LENGTH = 10**9
UNBOUNDED = 2**30  # a window's reach that no sequence exceeds, and that keeps positions within int32
EMPTY, PARTIAL, FULL = range(3)  # the kinds of block. Only in a partial one is mask_mod asked
LARGEST_TILE = 128  # with blocks, each side of a tile divides this


class Problem(NamedTuple):
    """The arguments of the custom ops. The optional tensors that are present specialise the kernels.

    q, k and v are (slots, rows, heads, dim). A slot holds one sequence, all the packed ones, or a page.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None = None  # (batch, heads, queries, keys), any of which may be 1
    sink: Tensor | None = None  # float32 (heads,)
    alibi_slopes: Tensor | None = None  # float32 (batch or 1, heads)
    key_mask: Tensor | None = None  # like attn_mask, but with one row for all queries, and no gradient
    blocks: Tensor | None = None  # (batch or 1, heads or 1, query blocks, key blocks): the kind of each
    seed: Tensor | None = None  # int32 (2,), with dropout

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    appended: int = 0  # keys that follow cache_seqlens
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0

    scale: float = 1.0
    softcap: float = 0.0
    dropout_p: float = 0.0
    left: int = UNBOUNDED  # how many keys a query sees before its diagonal; negative moves the band
    right: int = UNBOUNDED
    deterministic: bool = False
    has_all_keys: bool = True  # otherwise the backward pass gets the LSE of more keys than these

    score_mod: str = ""  # see mods/program.py
    mask_mod: str = ""
    block_queries: int = 0
    block_keys: int = 0
    captured: Sequence[Tensor] = ()


TENSORS = Problem._fields.index("appended")  # how many fields are tensors. They come first


class Rotary(NamedTuple):
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = True
    queries_advance: bool = True  # otherwise all queries are rotated to the first new key's position


def batch_size(problem: Problem) -> int:
    return problem.q.shape[0] if problem.cu_seqlens_q is None else problem.cu_seqlens_q.shape[0] - 1


def key_capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The most keys that one sequence can have."""
    return k.shape[1] if block_table is None else k.shape[1] * block_table.shape[1]


def scales_first(problem: Problem) -> bool:
    """Otherwise the scale is folded into the exponential, which needs it positive and not flushed to zero."""
    biases = (problem.alibi_slopes, problem.attn_mask, problem.key_mask)
    is_biased = any(bias is not None and bias.is_floating_point() for bias in biases)
    return is_biased or problem.softcap > 0 or problem.score_mod != "" or not problem.scale > 1e-30


def shift_scale(problem: Problem) -> float:
    """What turns a kernel's `shift` into the largest score."""
    return 1.0 if scales_first(problem) else problem.scale


def is_banded(problem: Problem) -> bool:
    """Causal, or with a window."""
    return problem.left != UNBOUNDED or problem.right != UNBOUNDED
