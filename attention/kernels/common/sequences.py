"""Addresses a sequence's rows in dense, packed or paged tensors: all of them, or those in a list.

Every index that comes from a tensor is clamped, so that no bad value leads outside q, k or v.
A sequence whose indices needed that is not `is_valid`, and bad_indices.py makes its results NaN.
On the CPU, plan/lengths.py has raised for it by then; tests/attention/test_lengths.py holds the two together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import tilelang.language as T

from attention.kernels.specs import LIST_HEADER, KeyListHeader
from attention.kernels.variant import Variant
from attention.options import (
    BLOCK_SIZE,
    BLOCK_TABLE,
    CACHE_BATCH_IDX,
    CACHE_LEFTPAD,
    CACHE_SEQLENS,
    CU_SEQLENS_K,
    CU_SEQLENS_K_NEW,
)
from fused_softmax.blocks import Span, Tile
from fused_softmax.blocks.scalars import all_of, clamp, maximum, minimum, quotient, remainder
from fused_softmax.blocks.tile import GatheredTile
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

Index = tuple[Expr, ...]


@dataclass(frozen=True)
class RowSet:
    """A set of `count` rows of a tensor, where row `i` is `tensor[*index(i), :]`.

    The rows before `first` may hold anything, so a GPU loads zeros in their place, as it does past `count`.
    """

    index: Callable[[Expr], Index]
    count: Expr
    first: Expr = None

    def of(self, tensor: Buffer, vector: int = 1) -> GatheredTile:
        return cast(GatheredTile, Tile.gathered(tensor, self.index, self.count, vector, first_row=self.first))


@dataclass(frozen=True)
class Sequence:
    """One sequence: `length` rows from `start` on. `slot` indexes the batch, or with `pages` their table."""

    slot: Expr
    start: Expr
    length: Expr
    pages: "Pages | None" = None
    is_valid: Expr = True  # whether its slot, offsets and lengths were all in range
    appended: Expr = 0  # how many of its last rows this call has appended
    chosen: "Chosen | None" = None  # if given, the sequence is only these of the rows from `start` on

    @property
    def is_contiguous(self) -> bool:
        return self.pages is None and self.chosen is None

    def locate(self, position: Expr) -> Index:
        """The first two indices of a token in the tensor: (batch or page, row)."""
        row = self.start + (self.chosen.position(position) if self.chosen else position)
        return self.pages.locate(self.slot, row) if self.pages else (self.slot, row)

    def rows(self, positions: Span, head: Expr, seen: Span | None = None) -> RowSet:
        """One head's rows at `positions`, cut off at the sequence's end, or to its part that is `seen`.

        A masked key's weight is 0, but 0 * NaN is NaN. So keys that no query sees must not be loaded.
        """
        stop = self.length if seen is None else seen.stop
        first = None if seen is None else seen.start - positions.start
        count = minimum(positions.stop, stop) - positions.start
        return RowSet(lambda i: (*self.locate(positions.start + i), head), count, first)


@dataclass(frozen=True)
class Pages:
    table: Buffer
    count: Expr
    size: Expr

    def entry(self, slot: Expr, row: Expr) -> Expr:
        return self.table[slot, minimum(quotient(row, self.size), self.table.shape[1] - 1)]

    def has(self, page: Expr) -> Expr:
        return all_of(page >= 0, page < self.count)

    def locate(self, slot: Expr, row: Expr) -> Index:
        return clamp(self.entry(slot, row), 0, self.count - 1), remainder(row, self.size)


@dataclass(frozen=True)
class Chosen:
    """The blocks of keys in one row of `key_lists`, which key_lists.py writes."""

    lists: Buffer
    row: Index
    block_size: Expr
    length: Expr  # in keys

    @property
    def has_single_keys(self) -> bool:
        return isinstance(self.block_size, int)

    def position(self, place: Expr) -> Expr:
        """The position of the key at `place` in the list. Past the list's end, that is its last key's."""
        place = minimum(place, maximum(self.length - 1, 0))
        block = self.lists[(*self.row, LIST_HEADER + quotient(place, self.block_size))]
        return settled(block * self.block_size + remainder(place, self.block_size))


@dataclass(frozen=True)
class Cache:
    """The KV cache's shape, paged or not: room for `slots` sequences of up to `capacity` tokens."""

    slots: Expr
    capacity: Expr
    pages: Pages | None

    @classmethod
    def of(cls, args: Any, variant: Variant) -> "Cache":
        slots, rows = args.k.shape[:2]
        if not variant.has(BLOCK_TABLE):
            return cls(slots, rows, None)
        table = args.block_table
        return cls(table.shape[0], table.shape[1] * rows, Pages(table, slots, rows))


def clamp_index(untrusted: Expr, greatest: Expr) -> Expr:
    """Clamps an index into a variable. Inlined, TileLang moves arithmetic inside the clamp and overflows."""
    return settled(clamp(untrusted, 0, greatest))


def query_sequence(args: Any, batch: Expr, rows: Expr) -> Sequence:
    """In a tensor that has q's tokens, and `rows` of them in a slot."""
    if not hasattr(args, "cu_seqlens_q"):
        return Sequence(batch, 0, rows)
    return _used_part(packed_sequence(args.cu_seqlens_q, batch, rows), args, "seqused_q", batch)


def key_sequence(args: Any, variant: Variant, batch: Expr) -> Sequence:
    cache = Cache.of(args, variant)
    if not variant.has(CU_SEQLENS_K):
        whole = _cached_sequence(args, variant, cache, batch)
    elif cache.pages is None:
        whole = packed_sequence(args.cu_seqlens_k, batch, cache.capacity)
    else:
        packed = packed_sequence(args.cu_seqlens_k, batch, 2**31 - 1)
        length = clamp_index(packed.length, cache.capacity)
        whole = Sequence(batch, 0, length, cache.pages, all_of(packed.is_valid, length == packed.length))
    return _used_part(whole, args, "seqused_k", batch)


def chosen_keys(args: Any, variant: Variant, slot: Expr, row: Expr, kv_head: Expr) -> tuple[Expr, Sequence]:
    """In sparse attention, returns the number of a token's sequence, and the keys that it has chosen."""
    lists = args.key_lists
    own = slot, row, settled(minimum(kv_head, lists.shape[2] - 1))
    header = KeyListHeader(*(lists[(*own, column)] for column in range(LIST_HEADER)))
    length = settled(header.length)
    keys = Sequence(
        slot=settled(header.slot),
        start=settled(header.start),
        length=length,
        pages=Cache.of(args, variant).pages,
        is_valid=header.faults == 0,
        chosen=Chosen(lists, own, block_size_of(args, variant), length),
    )
    return header.sequence, keys


def block_size_of(args: Any, variant: Variant) -> Expr:
    return args.block_size if variant.has(BLOCK_SIZE) else BLOCK_SIZE.default


def packed_sequence(cu_seqlens: Buffer, batch: Expr, total: Expr) -> Sequence:
    start, stop = clamp_index(cu_seqlens[batch], total), clamp_index(cu_seqlens[batch + 1], total)
    length = settled(maximum(stop - start, 0))
    is_valid = all_of(cu_seqlens[batch] == start, cu_seqlens[batch + 1] == start + length)
    return Sequence(0, start, length, is_valid=is_valid)


def _cached_sequence(args: Any, variant: Variant, cache: Cache, batch: Expr) -> Sequence:
    """A sequence that has a slot of its own, with the tokens that this call appends."""
    slot = batch
    start, stop = 0, cache.capacity
    appended = 0
    conditions = []
    if variant.has(CACHE_BATCH_IDX):
        slot = clamp_index(args.cache_batch_idx[batch], cache.slots - 1)
        conditions.append(slot == args.cache_batch_idx[batch])
    if variant.has(CACHE_SEQLENS):
        cached = args.cache_seqlens[batch]
        appended = args.appended
        if variant.has(CU_SEQLENS_K_NEW):
            new = packed_sequence(args.cu_seqlens_k_new, batch, args.appended)
            appended = new.length
            conditions.append(new.is_valid)
        stop = settled(minimum(clamp_index(cached, cache.capacity) + appended, cache.capacity))
        conditions += [cached >= 0, cached == stop - appended]
    if variant.has(CACHE_LEFTPAD):
        start = clamp_index(args.cache_leftpad[batch], stop)
        conditions += [start == args.cache_leftpad[batch], start <= stop - appended]
    return Sequence(slot, start, stop - start, cache.pages, all_of(*conditions), appended)


def _used_part(sequence: Sequence, args: Any, name: str, batch: Expr) -> Sequence:
    if not hasattr(args, name):
        return sequence
    used = getattr(args, name)[batch]
    # After a negative count the sequence keeps all its rows, so that they become NaN rather than padding.
    length = settled(T.Select(used < 0, sequence.length, minimum(used, sequence.length)))
    return replace(sequence, length=length, is_valid=all_of(sequence.is_valid, used == length))
