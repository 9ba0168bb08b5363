"""One attention call, after validation. The custom ops take its fields by name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_HEAD_DIM, MAX_VALUE_DIM = 576, 512  # those of latent attention
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_LENGTH = 10**9
UNBOUNDED = 2**30  # a window size that no sequence exceeds, and that keeps positions within int32
EMPTY, PARTIAL, FULL = range(3)  # the kinds of block. Only in a partial one is mask_mod asked
LARGEST_TILE = 128  # with blocks, each side of a tile divides this


class Lengths(NamedTuple):
    """Where each sequence's rows are."""

    max_seqlen_q: int  # either may be UNBOUNDED: as long as the shapes allow
    max_seqlen_k: int
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None  # of an append


class Mask(NamedTuple):
    """Which keys a query sees."""

    left: int = UNBOUNDED  # keys before the query's diagonal; negative moves the band
    right: int = UNBOUNDED
    top_left: bool = False  # `right` counts from the diagonal through the first key, not through the last
    attn_mask: Tensor | None = (
        None  # (batch, heads, queries, keys), any of which may be 1; boolean, or a bias
    )
    key_mask: Tensor | None = None  # like attn_mask, but with one row for all queries, and no gradient
    mask_mod: str = ""  # see mods/program.py
    blocks: Tensor | None = None  # (batch or 1, heads or 1, query blocks, key blocks): the kind of each
    block_queries: int = 0
    block_keys: int = 0


class Score(NamedTuple):
    """What happens to a score."""

    scale: float = 1.0
    softcap: float = 0.0
    sink: Tensor | None = None  # float32 (heads,)
    alibi_slopes: Tensor | None = None  # float32 (batch or 1, heads or 1)
    score_mod: str = ""
    captured: Sequence[Tensor] = ()  # by either mod


class Dropout(NamedTuple):
    dropout_p: float = 0.0
    seed: Tensor | None = None  # int32 (2,)


class Descales(NamedTuple):
    """What q, k and v are multiplied by when they are read: float32 (batch or 1, kv_heads or 1)."""

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


class Shard(NamedTuple):
    """Where a DTensor's shard starts. Mods and dropout count sequences and heads in the whole."""

    first_batch: int = 0
    first_head: int = 0


GROUPS: dict[str, Any] = dict(
    mask=Mask, score=Score, dropout=Dropout, lengths=Lengths, descales=Descales, shard=Shard
)
FIELDS = {name: kind for group in GROUPS.values() for name, kind in group.__annotations__.items()}
DEFAULTS = {name: value for group in GROUPS.values() for name, value in group._field_defaults.items()}
# A new field must be named here too, at the end. Its default must mean what the ops did without it.
ADDED_FIELDS: tuple[str, ...] = ()
TENSORS = ["q", "k", "v", *(name for name, kind in FIELDS.items() if kind == Tensor | None)]


class Problem(NamedTuple):
    """q, k and v are (slots, rows, heads, dim). A slot holds one sequence, all the packed ones, or a page."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Lengths
    mask: Mask = Mask()
    score: Score = Score()
    dropout: Dropout = Dropout()
    deterministic: bool = False
    descales: Descales = Descales()
    shard: Shard = Shard()


def arguments_of(problem: Problem) -> dict[str, Any]:
    """An op's schema has no groups."""
    arguments = problem._asdict()
    for name in GROUPS:
        arguments.update(arguments.pop(name)._asdict())
    return arguments


def problem_of(arguments: Mapping[str, Any]) -> Problem:
    """The inverse of `arguments_of`. An optional tensor may be left out."""
    groups = {name: group._make(map(arguments.get, group._fields)) for name, group in GROUPS.items()}
    return Problem(**{name: groups[name] if name in groups else arguments[name] for name in Problem._fields})


def resolved(problem: Problem) -> Problem:
    """With what follows from the shapes. An op's scalars leave that out, because a tracer would keep them."""
    mask, lengths, queries, keys = problem.mask, problem.lengths, problem.q.shape[1], problem.k.shape[1]
    if mask.top_left and mask.right != UNBOUNDED:
        mask = mask._replace(right=mask.right + queries - keys, top_left=False)
    capacity = key_capacity(problem.k, lengths.block_table)
    if lengths.cu_seqlens_q is None:
        lengths = lengths._replace(max_seqlen_q=queries, max_seqlen_k=capacity)
    if lengths.max_seqlen_q == UNBOUNDED:
        lengths = lengths._replace(max_seqlen_q=longest_possible(queries, mask.attn_mask, -2))
    if lengths.max_seqlen_k == UNBOUNDED:
        lengths = lengths._replace(max_seqlen_k=longest_possible(capacity, mask.attn_mask, -1))
    return problem._replace(mask=mask, lengths=lengths)


def longest_possible(total: int, attn_mask: Tensor | None, axis: int) -> int:
    """Bounds a packed sequence's length by that axis of the mask, or if it broadcasts by all the tokens."""
    if isinstance(attn_mask, Tensor) and attn_mask.dim() >= -axis and attn_mask.shape[axis] != 1:
        return attn_mask.shape[axis]
    return total


def batch_size(q: Tensor, lengths: Lengths) -> int:
    return q.shape[0] if lengths.cu_seqlens_q is None else lengths.cu_seqlens_q.shape[0] - 1


def key_capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The most keys that one sequence can have."""
    return k.shape[1] if block_table is None else k.shape[1] * block_table.shape[1]


def scales_first(problem: Problem) -> bool:
    """Otherwise the scale is folded into the exponential, which needs it positive and not flushed to zero."""
    score, mask = problem.score, problem.mask
    is_biased = any(
        x is not None and x.is_floating_point() for x in (score.alibi_slopes, mask.attn_mask, mask.key_mask)
    )
    is_descaled = problem.descales.q_descale is not None or problem.descales.k_descale is not None
    return is_biased or is_descaled or score.softcap > 0 or score.score_mod != "" or not score.scale > 1e-30


def is_for_inference(problem: Problem) -> bool:
    """Whether the keys are in a cache, for which there is no backward kernel."""
    lengths = problem.lengths
    is_cached = lengths.block_table is not None or (lengths.cu_seqlens_q is None) != (
        lengths.cu_seqlens_k is None
    )
    return is_cached or problem.k.dtype in FLOAT8 or any(x is not None for x in problem.descales)


def shift_scale(problem: Problem) -> float:
    """What turns a kernel's `shift` into the largest score."""
    return 1.0 if scales_first(problem) else problem.score.scale


def with_bias(mask: Tensor, bias: Tensor) -> Tensor:
    """One additive mask in place of both."""
    return mask + bias if mask.is_floating_point() else torch.where(mask, bias, -torch.inf)


def is_banded(mask: Mask) -> bool:
    """Causal, or with a window."""
    return mask.left != UNBOUNDED or mask.right != UNBOUNDED


def recorded_shape(problem: Problem, record: str) -> tuple[int, ...]:
    """Of what the backward pass records for each score: "dmask", the signed "probabilities", or nothing."""
    q, lengths, mask = problem.q, problem.lengths, problem.mask.attn_mask
    if record == "probabilities":
        return batch_size(q, lengths), q.shape[2], lengths.max_seqlen_q, lengths.max_seqlen_k
    return tuple(mask.shape) if record and mask is not None else (0,)


def learned_tensors(problem: Problem, learned: str) -> list[Tensor]:
    """The captured tensors that get a gradient. `learned` has "1" for those, and "0" for the others."""
    return [x for x, flag in zip(problem.score.captured, learned, strict=False) if flag == "1"]
