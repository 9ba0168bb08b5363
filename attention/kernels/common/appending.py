"""Appends one token's keys and values to the cache, and applies the rotary embedding."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.common.sequences import Cache, Index, clamp_index
from attention.kernels.specs import AppendSpec
from fused_softmax.blocks.scalars import all_of, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.storage import narrowed, widened
from fused_softmax.runtime.tracing import Buffer, Expr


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
class Appender:
    args: Any
    spec: AppendSpec
    heads: StridedLoop
    elements: StridedLoop

    @T.inline
    def run(self, task: Expr) -> None:
        """Appends one token. A token that has no valid position in the cache is dropped."""
        args, variant, cache = self.args, self.spec.variant, Cache.of(self.args, self.spec.variant)
        batch, token = quotient(task, args.tokens), remainder(task, args.tokens)
        slot = args.cache_batch_idx[batch] if variant.has("cache_batch_idx") else batch
        length = args.cache_seqlens[batch]
        position = clamp_index(length, cache.capacity) + token
        if all_of(
            token < args.new_k.shape[1], slot >= 0, slot < cache.slots, length >= 0, position < cache.capacity
        ):
            page = cache.pages.entry(slot, position) if cache.pages is not None else slot
            row = remainder(position, args.k.shape[1])
            if all_of(page >= 0, page < args.k.shape[0]):
                self._copy(
                    args.new_k, (batch, token), args.k, (page, row), position if variant.has("cos") else None
                )
                self._copy(args.new_v, (batch, token), args.v, (page, row), None)
        if variant.has("cos"):
            if token < args.q.shape[1]:
                query_position = position - token + token * args.query_step
                self._copy(args.q, (batch, token), args.rotated_q, (batch, token), query_position)

    @T.inline
    def _copy(self, source: Buffer, origin: Index, target: Buffer, to: Index, position: Expr) -> None:
        """Copies all the heads of a token, with the rotary embedding of `position` unless that is None."""
        pairs = 0 if position is None else self.args.cos.shape[1]
        for head_iteration in self.heads.loop(source.shape[2]):
            head = self.heads.index(head_iteration)
            if position is not None:
                angles = minimum(position, self.args.cos.shape[0] - 1)
                for iteration in self.elements.loop(pairs):
                    pair = self.elements.index(iteration)
                    a, b = (2 * pair, 2 * pair + 1) if self.spec.interleaved else (pair, pair + pairs)
                    x, y = widened(source[(*origin, head, a)]), widened(source[(*origin, head, b)])
                    cos, sin = widened(self.args.cos[angles, pair]), widened(self.args.sin[angles, pair])
                    target[(*to, head, a)] = narrowed(x * cos - y * sin, target.dtype)
                    target[(*to, head, b)] = narrowed(x * sin + y * cos, target.dtype)
            for iteration in self.elements.loop(source.shape[3] - 2 * pairs):
                rest = 2 * pairs + self.elements.index(iteration)
                target[(*to, head, rest)] = source[(*origin, head, rest)]
