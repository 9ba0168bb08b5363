"""Computes a score from q . k (scale, softcap, score_mod, biases and masks), and its derivative."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from attention.descriptors import Dimension, OptionalTensor
from attention.effects import Effect
from attention.kernels.common.block_sparse import BlockList
from attention.kernels.common.dropout import dropout_keeps
from attention.kernels.common.sequences import Index, Sequence, key_sequence, query_sequence
from attention.kernels.variant import Variant
from attention.mods.codegen import Evaluation, Hoisted
from attention.options import (
    ALIBI_SLOPES,
    ATTENTION_CHUNK,
    ATTN_MASK,
    CACHE_LEFTPAD,
    DWEIGHTS,
    K_DESCALE,
    KEY_MASK,
    MASK_TANGENT,
    Q_DESCALE,
    QUERY_POSITIONS,
    SOFTCAP,
)
from attention.problem import SLOPES
from fused_softmax.blocks import Band, Bounds, Mask, Span
from fused_softmax.blocks.scalars import all_of, minimum, quotient
from fused_softmax.blocks.scores import MINUS_INFINITY
from fused_softmax.formulas.dual import Dual
from fused_softmax.formulas.evaluator import unfused
from fused_softmax.runtime.language.storage import widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

# For each load from a learned tensor: its element, with all those tensors end to end, and the score's slope.
LoadSlopes = dict[int, tuple[Expr, Any]]


@dataclass(frozen=True)
class ScoreIndex:
    """The head, query and key of one score. In a partial tile, they may lie past the sequence's end."""

    head: Expr
    query: Expr
    key: Expr

    def moved(self, queries: Expr, keys: Expr) -> "ScoreIndex":
        return ScoreIndex(self.head, self.query + queries, self.key + keys)


@dataclass(frozen=True)
class Scoring:
    """The score function and the masks of sequence number `batch`."""

    args: Any
    variant: Variant
    batch: Expr
    queries: Sequence
    keys: Sequence
    read_mask: Callable[[ScoreIndex], Expr] | None = None  # a back end's faster way to read attn_mask
    head_scale: Expr = None  # the scale with one KV head's descales, once `for_kv_head` has read them
    read_dweights: Callable[[ScoreIndex], Expr] | None = None  # like `read_mask`
    read_position: Callable[[ScoreIndex], Expr] | None = None  # the same for `query_positions`
    write_record: Callable[[ScoreIndex, Expr], None] | None = None  # a back end's faster way to `record`
    hoisted_score_mod: Callable[[ScoreIndex], Hoisted] | None = None  # see hoisting.py
    hoisted_mask_mod: Callable[[ScoreIndex], Hoisted] | None = None
    may_mask: Expr = True  # false in a tile that the survey has found whole

    @classmethod
    def of(cls, args: Any, variant: Variant, batch: Expr) -> "Scoring":
        queries = query_sequence(args, batch, args.q.shape[1])
        keys = key_sequence(args, variant, batch)
        return cls(args, variant, batch, queries, keys)

    def for_kv_head(self, kv_head: Expr) -> "Scoring":
        """For the scores of one KV head, whose descales are then read once."""
        if not self.variant.has_effect(Effect.SCORE_DESCALE):
            return self
        return replace(self, head_scale=settled(self._descaled(kv_head)))

    @property
    def band(self) -> Band:
        """The band of q's rows. Chosen queries lie anywhere, so they have none, and `score` masks them."""
        return Band() if self.variant.has(QUERY_POSITIONS) else self._band_of_positions

    @property
    def _band_of_positions(self) -> Band:
        chunk = self.args.attention_chunk if self.variant.has(ATTENTION_CHUNK) else None
        queries = self.args.all_queries if self.variant.has(QUERY_POSITIONS) else self.queries.length
        return Band(self.args.left, self.args.right, self.keys.length - queries, chunk)

    @property
    def mask(self) -> Mask:
        """The length, causal and window masks. They depend only on positions, so tiles can be skipped."""
        return Bounds(cols=self.keys.length) & self.band

    def keys_seen_by(self, queries: Span) -> Span:
        any_query = queries.start < queries.stop
        if self.variant.has(QUERY_POSITIONS):
            queries = Span(0, self.args.all_queries)
        return self._band_of_positions.narrow(queries, Span(0, T.Select(any_query, self.keys.length, 0)))

    def seen_keys(self) -> Span:
        """The keys that any of the sequence's queries sees. The others may hold anything."""
        return settled_span(self.keys_seen_by(Span(0, self.queries.length)))

    def queries_that_see(self, keys: Span) -> Span:
        return self.band.transposed().narrow(keys, Span(0, self.queries.length))

    @property
    def softmax_scale(self) -> Expr:
        """The scale that the exponential must apply: 1 if `score` has applied it already."""
        return 1.0 if self.variant.scales_first else self.args.scale

    @property
    def modifies_scores(self) -> Expr:
        masks_each = self.variant.has_effect(Effect.MASK_TENSOR) or self.variant.has(QUERY_POSITIONS)
        return self.variant.scales_first or (masks_each and self.may_mask)

    def score(self, product: Expr, at: ScoreIndex) -> Expr:
        """The score of q . k: scaled, capped, passed through `score_mod`, biased, and masked by tensors.

        The backward pass must find the same bits: beside a large score, one rounding is a large factor in P.
        """
        args = self.args
        variant = self.variant
        score = self._capped(product, at)
        if variant.score_mod:
            mod = self._score_mod(score, at)
            score = self._unless_out_of_bounds(mod, mod.result)
        if variant.has(ALIBI_SLOPES):
            score -= unfused(_broadcast(args.alibi_slopes, self.batch, at.head) * self._distance(at), args)
        if variant.has(ATTN_MASK):
            entry = self.read_mask(at) if self.read_mask else self.mask_entry(ATTN_MASK, at)
            score = _masked(score, entry, variant.dtype_of(ATTN_MASK))
        if variant.has(KEY_MASK):
            score = _masked(score, self.mask_entry(KEY_MASK, at), variant.dtype_of(KEY_MASK))
        if variant.has(QUERY_POSITIONS):
            score = self._in_band(score, at)
        return score

    def dweight(self, at: ScoreIndex, weight: Expr) -> Expr:
        """The gradient of a score's `weight`. That of a weight of 0 is ignored, as skipped tiles are."""
        entry = self.read_dweights(at) if self.read_dweights else self.mask_entry(DWEIGHTS, at)
        return T.Select(weight == 0, 0.0, widened(entry))

    def mask_entry(self, mask: OptionalTensor, at: ScoreIndex) -> Expr:
        return getattr(self.args, mask.name)[self.mask_index(mask, at)]

    def mask_index(self, mask: OptionalTensor, at: ScoreIndex) -> Index:
        """Where a score's entry is in `ATTN_MASK`, `KEY_MASK` or `DWEIGHTS`."""
        row = at.query if Dimension.QUERIES in mask.axes else 0
        column = at.key + self.keys.start if self.variant.has(CACHE_LEFTPAD) else at.key
        return _clamped(getattr(self.args, mask.name), self.batch, at.head, row, column)

    def needs_mask_mod(self, block_list: BlockList | None, step: Expr) -> Expr:
        return bool(self.variant.mask_mod) and (block_list.is_partial(step) if block_list else self.may_mask)

    def mask_mod(self, at: ScoreIndex) -> Evaluation:
        hoisted = self.hoisted_mask_mod(at) if self.hoisted_mask_mod else None
        return Evaluation(self.variant.mask_mod, self.args, self.in_whole(at), hoisted=hoisted)

    def apply_mask_mod(self, value: Expr, at: ScoreIndex) -> Expr:
        mod = self.mask_mod(at)
        return self._unless_out_of_bounds(mod, T.Select(mod.result != 0, value, MINUS_INFINITY))

    def slopes(self, product: Expr, at: ScoreIndex) -> tuple[Expr, LoadSlopes]:
        """The score's derivatives with respect to scale * q . k, and to what it loads of learned tensors."""
        slope: Expr = 1.0
        if self.variant.has(SOFTCAP):
            slope = 1 - self._tanh(product, at) * self._tanh(product, at)
        if not self.variant.score_mod:
            return slope, self._alibi_slopes(at)
        mod = self._score_mod(self._capped(product, at), at, self.variant.learned)
        return slope * mod.slope, mod.load_slopes | self._alibi_slopes(at)

    def score_tangent(self, product: Dual, at: ScoreIndex) -> Expr:
        """The score's tangent, from that of q . k and those of the bias and the learned tensors."""
        slope, load_slopes = self.slopes(product.value, at)
        tangent = slope * (product.tangent * self.args.scale)
        for element, load_slope in load_slopes.values():
            tangent += load_slope * self.args.learned_tangent[element]
        if self.variant.has(MASK_TANGENT):
            tangent += widened(self.mask_entry(MASK_TANGENT, at))
        return tangent

    def dual_slopes(self, product: Dual, at: ScoreIndex) -> tuple[Dual, LoadSlopes]:
        """`slopes`, each with its tangent. That is a constant's, unless there is a softcap or a score_mod."""
        args = self.args
        slope = Dual.of(1)
        capped_tangent = product.tangent * args.scale
        if self.variant.has(SOFTCAP):
            value = settled(self._tanh(product.value, at))
            capped_tangent = settled(capped_tangent * (1 - value * value))
            tanh = Dual(value, capped_tangent / args.softcap)
            slope = 1 - tanh * tanh
        load_slopes = self._alibi_slopes(at)
        if self.variant.score_mod:
            mod = self._score_mod(self._capped(product.value, at), at, self.variant.learned)
            elements = {load: element for load, (element, _) in mod.load_slopes.items()}
            load_tangents = {load: args.learned_tangent[element] for load, element in elements.items()}
            mod_slope, of_loads = mod.dual_slopes(capped_tangent, load_tangents)
            slope *= mod_slope
            load_slopes |= {load: (elements[load], of_loads[load]) for load in elements}
        return slope, load_slopes

    def dropout_keeps(self, at: ScoreIndex) -> Expr:
        if not self.variant.has_effect(Effect.DROPOUT):
            return True
        return dropout_keeps(self.args, **self.in_whole(at))

    @property
    def dropout_scale(self) -> Expr:
        return self.args.dropout_scale if self.variant.has_effect(Effect.DROPOUT) else 1.0

    def kv_head(self, head: Expr) -> Expr:
        return quotient(head, quotient(self.args.q.shape[2], self.args.k.shape[2]))

    def in_whole(self, at: ScoreIndex) -> dict[str, Expr]:
        """A score's indices in the whole tensors, of which the kernel may have a shard."""
        batch = self.batch + self.args.first_batch
        head = at.head + self.args.first_head
        return {"batch": batch, "head": head, "query": self._position(at), "key": at.key}

    def _position(self, at: ScoreIndex) -> Expr:
        """A query's position in its sequence. That is its row of q, unless the queries are chosen."""
        if not self.variant.has(QUERY_POSITIONS):
            return at.query
        return (
            self.read_position(at) if self.read_position else _broadcast(self.args.query_positions, at.query)
        )

    def _in_band(self, score: Expr, at: ScoreIndex) -> Expr:
        """Masks a chosen query's score. A position that the CPU would refuse gets NaN."""
        position = settled(self._position(at))
        score = T.Select(self._band_of_positions.keeps(position, at.key), score, MINUS_INFINITY)
        return T.Select(all_of(position >= 0, position < self.args.all_queries), score, math.nan)

    def _distance(self, at: ScoreIndex) -> Expr:
        """How far a key is from the query's diagonal, for ALiBi."""
        behind = self._position(at) + self._band_of_positions.offset - at.key
        return T.call_pure_extern("float32", "fabsf", T.cast(behind, "float32"))

    def _alibi_slopes(self, at: ScoreIndex) -> LoadSlopes:
        """The score's derivative with respect to its ALiBi slope. The slopes lie first in `dcaptured`."""
        if SLOPES not in self.variant.learned:
            return {}
        batch, head = _clamped(self.args.alibi_slopes, self.batch, at.head)
        return {SLOPES: (batch * self.args.alibi_slopes.shape[1] + head, -self._distance(at))}

    def _score_mod(self, score: Expr, at: ScoreIndex, learned: Any = None) -> Evaluation:
        inputs = {"score": score, **self.in_whole(at)}
        hoisted = self.hoisted_score_mod(at) if self.hoisted_score_mod else None
        return Evaluation(self.variant.score_mod, self.args, inputs, learned, hoisted)

    def _unless_out_of_bounds(self, mod: Evaluation, value: Expr) -> Expr:
        if not mod.may_fail:
            return value
        return T.Select(mod.out_of_bounds == 0, value, self.args.out_of_bounds_score)

    def _capped(self, product: Expr, at: ScoreIndex) -> Expr:
        if self.variant.has(SOFTCAP):
            return unfused(self.args.softcap * self._tanh(product, at), self.args)
        return unfused(product * self._scale(at), self.args) if self.variant.scales_first else product

    def _tanh(self, product: Expr, at: ScoreIndex) -> Expr:
        return T.tanh(product * (self._scale(at) / self.args.softcap))

    def _scale(self, at: ScoreIndex) -> Expr:
        return self._descaled(self.kv_head(at.head)) if self.head_scale is None else self.head_scale

    def _descaled(self, kv_head: Expr) -> Expr:
        q = descale(self.args, Q_DESCALE, self.batch, kv_head)
        k = descale(self.args, K_DESCALE, self.batch, kv_head)
        return self.args.scale * (q * k)


def settled_span(span: Span) -> Span:
    return Span(settled(span.start), settled(span.stop))


def descale(args: Any, option: OptionalTensor, batch: Expr, kv_head: Expr) -> Expr:
    """One KV head's factor in one of the three descales, which is 1 if the call has no such tensor."""
    tensor = getattr(args, option.name, None)
    return 1.0 if tensor is None else _broadcast(tensor, batch, kv_head)


def _masked(score: Expr, entry: Expr, dtype: str) -> Expr:
    """Applies a mask tensor's entry. A masked score is -inf even if it was NaN."""
    if dtype == "bool":
        return T.Select(T.cast(entry, "bool"), score, MINUS_INFINITY)
    return T.Select(widened(entry) == MINUS_INFINITY, MINUS_INFINITY, score + widened(entry))


def _broadcast(tensor: Buffer, *index: Expr) -> Expr:
    return tensor[_clamped(tensor, *index)]


def _clamped(tensor: Buffer, *index: Expr) -> Index:
    """Clamping the indices both broadcasts and keeps a partial tile in bounds."""
    return tuple(minimum(i, size - 1) for i, size in zip(index, tensor.shape, strict=True))
