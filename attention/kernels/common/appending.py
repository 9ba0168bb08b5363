"""Appends one token's keys and values to the cache, and applies the rotary embedding."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from attention.descriptors import OptionalTensor
from attention.kernels.common.ordering import binary_search
from attention.kernels.common.scoring import descale
from attention.kernels.common.sequences import Cache, Index, clamp_index, packed_sequence
from attention.kernels.specs import AppendSpec
from attention.options import (
    CACHE_BATCH_IDX,
    COS,
    CU_SEQLENS_K_NEW,
    CU_SEQLENS_Q,
    K_DESCALE,
    MAX_LENGTH,
    Q_DESCALE,
    ROTARY_SEQLENS,
    V_DESCALE,
)
from fused_softmax.blocks import float8
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.storage import narrowed, widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled


@dataclass(frozen=True)
class StridedLoop:
    """One thread's part of a loop: every `step`th index from `first` on."""

    first: Expr = 0
    step: int = 1

    def loop(self, length: Expr) -> Any:
        return T.serial(tiles_in(length - self.first, self.step))

    def index(self, iteration: Expr) -> Expr:
        return self.first + iteration * self.step


@dataclass(frozen=True)
class Token:
    """The `number`th new token of sequence `batch`, at `index` in its tensor."""

    exists: Expr
    batch: Expr
    number: Expr
    index: Index


@dataclass(frozen=True)
class Appender:
    """One thread's part of an append: it takes these `heads` of a token, and these `elements` of each."""

    args: Any
    spec: AppendSpec
    heads: StridedLoop
    elements: StridedLoop

    @T.inline
    def run(self, task: Expr) -> None:
        """Appends one token, and rotates one query."""
        args = self.args
        variant = self.spec.variant
        key = self._token(task, args.new_k, CU_SEQLENS_K_NEW)
        if key.exists:
            self._append(key)
        if variant.has(COS):
            query = self._token(task, args.q, CU_SEQLENS_Q)
            if query.exists:
                position = self._first_rotary_position(query.batch) + query.number * args.query_step
                self._copy(Q_DESCALE, query, args.q, args.rotated_q, query.index, position)

    @T.inline
    def _append(self, token: Token) -> None:
        """A token that has no valid position in the cache is dropped, and its sequence gets NaN."""
        args = self.args
        variant = self.spec.variant
        cache = Cache.of(args, variant)
        slot = args.cache_batch_idx[token.batch] if variant.has(CACHE_BATCH_IDX) else token.batch
        length = args.cache_seqlens[token.batch]
        position = clamp_index(length, cache.capacity) + token.number
        if all_of(slot >= 0, slot < cache.slots, length >= 0, position < cache.capacity):
            page = cache.pages.entry(slot, position) if cache.pages is not None else slot
            row = remainder(position, args.k.shape[1])
            if all_of(page >= 0, page < args.k.shape[0]):
                rotation = T.meta_var(self._key_rotation(token, position))
                self._copy(K_DESCALE, token, args.new_k, args.k, (page, row), rotation)
                self._copy(V_DESCALE, token, args.new_v, args.v, (page, row), None)

    def _first_rotary_position(self, batch: Expr) -> Expr:
        """The position of a sequence's first new token. A negative `rotary_seqlens` is past any table."""
        if not self.spec.variant.has(ROTARY_SEQLENS):
            return clamp_index(self.args.cache_seqlens[batch], MAX_LENGTH)
        given = self.args.rotary_seqlens[batch]
        return T.Select(given < 0, MAX_LENGTH, minimum(given, MAX_LENGTH))

    def _key_rotation(self, token: Token, cache_position: Expr) -> Expr:
        """The position that a new key is rotated to, or None without a rotary embedding."""
        if self.spec.variant.has(ROTARY_SEQLENS):
            return self._first_rotary_position(token.batch) + token.number
        return cache_position if self.spec.variant.has(COS) else None

    def _token(self, task: Expr, tensor: Buffer, boundaries: OptionalTensor) -> Token:
        """A task's token in `tensor`, which is packed if the call has `boundaries`."""
        slots, rows = tensor.shape[:2]
        if not self.spec.variant.has(boundaries):
            batch = settled(quotient(task, maximum(rows, 1)))
            number = settled(remainder(task, maximum(rows, 1)))
            return Token(task < slots * rows, batch, number, (batch, number))
        cu_seqlens = getattr(self.args, boundaries.name)
        batch = binary_search(task, lambda batch: cu_seqlens[batch], cu_seqlens.shape[0] - 1)
        sequence = packed_sequence(cu_seqlens, batch, rows)
        number = settled(task - sequence.start)
        return Token(all_of(number >= 0, number < sequence.length), batch, number, (0, task))

    @T.inline
    def _copy(
        self, factor: OptionalTensor, token: Token, source: Buffer, target: Buffer, to: Index, position: Expr
    ) -> None:
        """Copies all the heads of a token, with the rotary embedding of `position` unless that is None.

        `factor` is the source's descale, which divides what goes into an 8-bit cache.
        """
        pairs = 0 if position is None else self.args.cos.shape[1]
        for head_iteration in self.heads.loop(source.shape[2]):
            head = self.heads.index(head_iteration)
            stored = T.meta_var(partial(self._stored, factor, token.batch, head, target.dtype))
            if position is not None:
                angles = minimum(position, self.args.cos.shape[0] - 1)
                if_in_table = T.Select(angles == position, 1.0, math.nan)  # a GPU cannot raise an error
                for iteration in self.elements.loop(pairs):
                    pair = self.elements.index(iteration)
                    a, b = (2 * pair, 2 * pair + 1) if self.spec.interleaved else (pair, pair + pairs)
                    x, y = widened(source[(*token.index, head, a)]), widened(source[(*token.index, head, b)])
                    cos = widened(self.args.cos[angles, pair]) * if_in_table
                    sin = widened(self.args.sin[angles, pair])
                    target[(*to, head, a)] = stored(x * cos - y * sin)
                    target[(*to, head, b)] = stored(x * sin + y * cos)
            for iteration in self.elements.loop(source.shape[3] - 2 * pairs):
                rest = 2 * pairs + self.elements.index(iteration)
                element = T.meta_var(source[(*token.index, head, rest)])
                target[(*to, head, rest)] = (
                    element if source.dtype == target.dtype else stored(widened(element))
                )

    def _stored(self, factor: OptionalTensor, batch: Expr, head: Expr, declared: str, value: Expr) -> Expr:
        if factor is Q_DESCALE or not self.spec.quantises:
            return narrowed(value, declared)
        return float8.saturated(value / descale(self.args, factor, batch, head), self.spec.variant.float8)
