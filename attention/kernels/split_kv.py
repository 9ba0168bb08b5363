"""Split-KV's rule: how many tasks a sequence has in decode, and into how many splits its keys are cut.

The CPU's planner applies it to Python integers, and the GPU's schedule kernel to TIR expressions. Each passes
its own `Arithmetic`, because a planner must not import TileLang.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from attention.kernels.specs import Integer

_MAX_KEYS_PER_SPLIT = 2**30  # more than any sequence has, and within int32


class Arithmetic(NamedTuple):
    """The operations that Python integers and TIR expressions spell differently."""

    minimum: Callable[[Integer, Integer], Integer]
    maximum: Callable[[Integer, Integer], Integer]
    quotient: Callable[[Integer, Integer], Integer]
    select: Callable[[Integer, Integer, Integer], Integer]  # of a condition, its value if true, and if false
    as_int32: Callable[[Integer], Integer]

    def tiles_in(self, length: Integer, size: Integer) -> Integer:
        return self.quotient(length + size - 1, size)


def _select(condition: bool, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false


ON_HOST = Arithmetic(min, max, operator.floordiv, _select, int)


def decode_tiles(ops: Arithmetic, rows: Integer, head_sets: Integer, tile_rows: Integer) -> Integer:
    """Returns a sequence's tasks before any split.

    Decode packs GQA: a set of KV heads has `rows` rows, one per query and query head.
    """
    return head_sets * ops.tiles_in(rows, tile_rows)


def part_rows(ops: Arithmetic, splits: Integer, queries: Integer) -> Integer:
    """Returns the rows that a sequence takes in the splits' results. With one split, it writes `out`."""
    return ops.select(splits > 1, splits * queries, 0)


class DecodeRule(NamedTuple):
    """Which sequences of a packed batch the decode kernel takes, and how it splits them."""

    decoded: Integer  # it takes those with up to so many queries
    splittable: Integer  # and splits those with up to so many
    max_splits: Integer
    wanted_tasks: Integer  # in the whole batch. With 0, a sequence's splits depend on its own length alone
    keys_per_split: Integer  # at least

    def tasks(self, ops: Arithmetic, queries: Integer, tiles: Integer) -> Integer:
        """Returns a sequence's `decode_tiles`, or 0 if the forward kernel takes it."""
        return ops.select(queries <= self.decoded, tiles, 0)

    def split_length(self, ops: Arithmetic, total_keys: Integer) -> Integer:
        """Returns the keys per split that cut `total_keys`, the sum over all tasks, into `wanted_tasks`."""
        share = ops.tiles_in(total_keys, ops.maximum(self.wanted_tasks, 1))
        share = ops.as_int32(ops.minimum(share, _MAX_KEYS_PER_SPLIT))
        return ops.maximum(ops.select(self.wanted_tasks > 0, share, 0), self.keys_per_split)

    def splits(
        self, ops: Arithmetic, queries: Integer, keys: Integer, tasks: Integer, split_length: Integer
    ) -> Integer:
        """Returns the splits of a sequence that sees so many `keys`."""
        limit = ops.select((tasks > 0) & (queries <= self.splittable), self.max_splits, 1)
        return ops.maximum(ops.minimum(ops.quotient(keys, split_length), limit), 1)
