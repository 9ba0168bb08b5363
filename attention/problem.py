"""One attention call, after validation."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_DIM = 256
MAX_LENGTH = 10**9
UNBOUNDED = 2**30  # a window's reach that no sequence exceeds, and that keeps positions within int32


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
    left: int = UNBOUNDED  # how many keys a query sees before its diagonal
    right: int = UNBOUNDED
    deterministic: bool = False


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
