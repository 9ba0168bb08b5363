"""Turns sparse attention's `indices` into key lists, through which its kernels address the keys.

A query's list has the blocks of keys that it names and sees, each once, in ascending order. Only the last can
be cut short, by the diagonal or the sequence's end. So the listed keys are a sequence like any other, with a
length and no holes, and the attention kernels need no mask for them.

    indices   7 -1  2  9  2  4        a query that sees the keys up to 7
    bitmap    0 0 1 0 1 0 0 1         a bit per block
    list      2  4  7                 a block's place is the number of bits before its own

That takes no sort. One `Team` makes each list, a window of the bitmap at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import tilelang.language as T

from attention.kernels.common.ordering import binary_search
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.sequences import Pages, block_size_of
from attention.kernels.common.signature import Declarer, Parameters, integers, option_scalars
from attention.kernels.specs import LIST_HEADER, Fault, KeyListHeader, KeyListScalars, KeyListSpec
from attention.options import BLOCK_SIZE, CU_SEQLENS_Q, KEY_LISTS
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, clamp, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled, variable, when

_WORD_BITS = 32
_NAMES_LAST_BLOCK = 2 * max(Fault)  # one more flag, beside the faults


class Team(Protocol):
    """The threads that make one list: one of the CPU's, or a GPU's block."""

    size: int
    member: Expr
    window: int  # the words of the bitmap that they hold at once

    def array(self, size: int) -> Buffer:
        """Returns an array of uint32 that the members share."""

    def sync(self) -> None:
        """Orders the members' accesses to their arrays."""

    def set_bits(self, array: Buffer, index: Expr, bits: Expr) -> None:
        """ORs `bits` into a word, which other members may be changing."""

    def count_bits(self, word: Expr) -> Expr: ...

    def exclusive_sum(self, value: Expr) -> tuple[Expr, Expr]:
        """Returns the sum of the earlier members' values, and that of all."""

    def has_valid_lengths(self, scoring: Scoring) -> Expr:
        """Whether the sequence's slot and lengths are valid, as far as the host has not checked them."""


def key_list_parameters(declare: Declarer, spec: KeyListSpec) -> Parameters:
    return {
        **declare.optional(spec.variant),
        **declare.rows(KEY_LISTS.name, rank=4, dtype="int32"),
        **option_scalars(spec.variant),
        **integers(*KeyListScalars._fields),
    }


def list_count(args: Any) -> Expr:
    slots, queries, heads, _ = args.indices.shape
    return slots * queries * heads


class KeyListWriter:
    """Writes list `number` of `key_lists`, from the same row of `indices`."""

    def __init__(self, args: Any, spec: KeyListSpec, number: Expr, team: Team) -> None:
        self._args = args
        self._team = team
        _, queries, heads, _ = args.indices.shape
        token = settled(quotient(number, heads))
        slot, row = settled(quotient(token, queries)), settled(remainder(token, queries))
        self._row = slot, row, settled(remainder(number, heads))

        sequence = slot
        if spec.variant.has(CU_SEQLENS_Q):
            sequence = binary_search(row, lambda each: args.cu_seqlens_q[each], args.batch)
        # `Scoring` asks for the slots and the rows of q and k, and for nothing else of them.
        k = SimpleNamespace(shape=[args.key_slots, args.key_rows])
        scoring = Scoring.of(SimpleNamespace(**vars(args), q=args.indices, k=k), spec.variant, sequence)
        self._scoring = scoring

        position = settled(row - scoring.queries.start)
        self._is_query = all_of(position >= 0, position < scoring.queries.length)  # and not padding
        seen = scoring.keys_seen_by(Span(position, position + 1))
        self._block_size = block_size_of(args, spec.variant)
        self._visible_keys = settled(T.Select(self._is_query, maximum(seen.stop, 0), 0))
        self._visible_blocks = settled(tiles_in(self._visible_keys, self._block_size))
        self._blocks = settled(tiles_in(scoring.keys.length, self._block_size))

    def write(self) -> None:
        flags = self._flags()
        blocks = self._write_blocks()
        cut_off = self._visible_blocks * self._block_size - self._visible_keys  # of the last visible block
        keys = self._scoring.keys
        header = KeyListHeader(
            length=blocks * self._block_size - T.Select(flags & _NAMES_LAST_BLOCK != 0, cut_off, 0),
            faults=flags & (_NAMES_LAST_BLOCK - 1),
            sequence=self._scoring.batch,
            slot=keys.slot,
            start=keys.start,
        )
        with when(self._team.member == 0):
            for column, value in enumerate(header):
                self._store(column, value)

    def _flags(self) -> Expr:
        """Returns the row's `Fault`s, and whether it names the last visible block."""
        team = self._team
        pages = self._scoring.keys.pages
        own = variable(_flag_if(T.Not(team.has_valid_lengths(self._scoring)), Fault.LENGTH))
        with self._each_entry() as block:
            assign(own, own | _flag_if(all_of(self._is_query, block == self._blocks), Fault.INDEX))
            assign(
                own, own | _flag_if(all_of(block >= 0, block + 1 == self._visible_blocks), _NAMES_LAST_BLOCK)
            )
            if pages is not None:
                with (
                    when(all_of(block >= 0, block < self._visible_blocks)),
                    self._each_page(pages, block) as page,
                ):
                    assign(own, own | _flag_if(T.Not(pages.has(page)), Fault.PAGE))

        shared = team.array(1)
        with when(team.member == 0):
            T.buffer_store(shared, T.uint32(0), [0])
        team.sync()
        team.set_bits(shared, 0, T.Cast("uint32", own))
        team.sync()
        return settled(T.Cast("int32", shared[0]))

    def _write_blocks(self) -> Expr:
        """Writes the list after its header, and returns its number of blocks."""
        team = self._team
        bitmap = team.array(team.window)
        ranks = team.array(team.window)  # per word, the listed blocks before it
        listed = variable(0)
        window_blocks = team.window * _WORD_BITS
        with T.serial(tiles_in(self._visible_blocks, window_blocks)) as number:
            first = settled(number * window_blocks)
            window = Span(first, settled(minimum(first + window_blocks, self._visible_blocks)))
            words = settled(tiles_in(window.stop - first, _WORD_BITS))
            with self._in_turn(words) as word:
                T.buffer_store(bitmap, T.uint32(0), [word])
            team.sync()
            with self._each_bit(window) as (_, word, bit):
                team.set_bits(bitmap, word, bit)
            team.sync()
            self._rank(bitmap, words, ranks, listed)
            team.sync()
            with self._each_bit(window) as (block, word, bit):  # a repeated block goes to one place again
                place = T.Cast("int32", ranks[word]) + team.count_bits(bitmap[word] & (bit - T.uint32(1)))
                self._store(LIST_HEADER + place, block)
            team.sync()
        return listed

    def _rank(self, bitmap: Buffer, words: Expr, ranks: Buffer, listed: Expr) -> None:
        """Counts the bits before each word, and adds all of them to `listed`."""
        team = self._team
        share = settled(tiles_in(words, team.size) | 1)  # odd, so that a warp's runs start in different banks
        start = settled(team.member * share)
        own_words = settled(clamp(words - start, 0, share))
        count = variable(0)
        with T.serial(own_words) as i:
            assign(count, count + team.count_bits(bitmap[start + i]))
        before, total = team.exclusive_sum(count)
        rank = variable(listed + before)
        with T.serial(own_words) as i:
            T.buffer_store(ranks, T.Cast("uint32", rank), [start + i])
            assign(rank, rank + team.count_bits(bitmap[start + i]))
        assign(listed, listed + total)

    @contextmanager
    def _each_bit(self, window: Span) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over the entries in a window. It gives the block, and its word and bit in the bitmap."""
        with self._each_entry() as block, when(all_of(block >= window.start, block < window.stop)):
            word = settled(quotient(block - window.start, _WORD_BITS))
            yield block, word, settled(T.uint32(1) << T.Cast("uint32", block & (_WORD_BITS - 1)))

    @contextmanager
    def _each_entry(self) -> Iterator[Expr]:
        """A loop over the row of `indices`. It gives -1 for none, and the number of blocks for a bad one."""
        indices = self._args.indices
        with self._in_turn(indices.shape[3]) as column:
            entry = indices[(*self._row, column)]
            limits = [T.cast(limit, entry.dtype) for limit in (-1, self._blocks)]
            yield settled(T.cast(clamp(entry, *limits), "int32"))

    @contextmanager
    def _each_page(self, pages: Pages, block: Expr) -> Iterator[Expr]:
        """A loop over the pages that hold a block's visible keys. The other pages may be anything."""
        keys = self._scoring.keys
        start = block * self._block_size
        stop = minimum(start + self._block_size, self._visible_keys)
        first = settled(quotient(keys.start + start, pages.size))
        is_single_key = not self._scoring.variant.has(BLOCK_SIZE)
        with T.serial(1 if is_single_key else tiles_in(keys.start + stop, pages.size) - first) as i:
            yield settled(pages.table[keys.slot, first + i])

    @contextmanager
    def _in_turn(self, count: Expr) -> Iterator[Expr]:
        """A loop over a member's share of the numbers below `count`."""
        team = self._team
        with T.serial(tiles_in(maximum(count - team.member, 0), team.size)) as step:
            yield step * team.size + team.member

    def _store(self, column: Expr, value: Expr) -> None:
        T.buffer_store(self._args.key_lists, T.cast(value, "int32"), [*self._row, column])


def _flag_if(condition: Expr, flag: int) -> Expr:
    return T.Select(condition, int(flag), 0)
