"""The survey: a small kernel that finds which cells of the scores the masks empty, cut, or keep whole.

It runs before attention's kernel, at every call, because a captured tensor may have changed. It evaluates
every score's mask, but only once for all the heads and sequences that share it. A task writes one row of
`tile_kinds`: EMPTY, PARTIAL or FULL for each cell of `CELL_QUERIES` by `CELL_KEYS`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import tilelang.language as T

from attention.descriptors import OptionalTensor
from attention.effects import Effect
from attention.kernels.common.hoisting import HoistedMod, Patch, StagedMod
from attention.kernels.common.ordering import first_tile, sequence_with_tile
from attention.kernels.common.scoring import ScoreIndex, Scoring, settled_span
from attention.kernels.variant import Variant
from attention.options import ATTN_MASK, BLOCKS, CU_SEQLENS_Q, KEY_MASK
from attention.problem import CELL_KEYS, CELL_QUERIES, EMPTY, FULL, PARTIAL
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.tracing import Expr, assign, each_lane, settled, variable, when

# What a mask does to some of a cell's scores. A mod *fails* where it indexes out of bounds.
_KEEPS, _DROPS, _FAILS = 1, 2, 4
_STRIP = 4  # keys, after which a thread sees whether it can stop


class Surveyors(NamedTuple):
    """A task's threads: `groups` take the cells in turn, and a group's members share out a cell's scores."""

    groups: int
    group: Expr
    member: Expr
    share: tuple[int, int]  # a member's queries and keys
    union: Callable[[Expr], Expr]  # of the flags of a group's members


def survey_tasks(args: Any) -> Expr:
    slots, heads, rows, _ = args.tile_kinds.shape
    return slots * heads * rows


def first_row(args: Any, variant: Variant, batch: Expr) -> Expr:
    """The row of `tile_kinds` that has a sequence's first queries."""
    if not variant.has(CU_SEQLENS_Q):
        return 0
    return first_tile(args.cu_seqlens_q, args.q.shape[1], batch, CELL_QUERIES)


def survey_row(args: Any, variant: Variant, task: Expr, team: Surveyors) -> None:
    _, heads, rows, columns = args.tile_kinds.shape
    row, plane = settled(remainder(task, rows)), quotient(task, rows)
    slot, head = settled(quotient(plane, heads)), settled(remainder(plane, heads))
    batch = slot
    if variant.has(CU_SEQLENS_Q):
        batch = sequence_with_tile(args.cu_seqlens_q, args.q.shape[1], row, CELL_QUERIES)
    scoring = Scoring.of(args, variant, batch)
    start = settled(maximum(row - first_row(args, variant, batch), 0) * CELL_QUERIES)
    queries = Span(start, settled(minimum(start + CELL_QUERIES, scoring.queries.length)))
    seen = settled_span(scoring.keys_seen_by(queries))

    with T.serial(settled(tiles_in(columns - team.group, team.groups))) as turn:
        column = settled(turn * team.groups + team.group)
        first_key = column * CELL_KEYS
        keys = settled_span(Span(maximum(first_key, seen.start), minimum(first_key + CELL_KEYS, seen.stop)))
        kind = variable(EMPTY)
        with when(keys.start < keys.stop):
            assign(kind, _Cell(scoring, head, queries, keys, team).kind())
        with when(team.member == 0):
            assign(args.tile_kinds[slot, head, row, column], T.cast(kind, args.tile_kinds.dtype))


class _Cell(NamedTuple):
    scoring: Scoring
    head: Expr
    queries: Span
    keys: Span
    team: Surveyors

    def kind(self) -> Expr:
        variant = self.scoring.variant
        flags = variable(self._of_blocks() if variant.has(BLOCKS) else _KEEPS)
        if variant.mask_mod:
            with when(flags == _KEEPS | _DROPS if variant.has(BLOCKS) else True):
                assign(flags, self.team.union(self._of_mask_mod()))
        kind = variable(_kind_of(flags))
        for mask in (KEY_MASK, ATTN_MASK):
            if variant.has(mask):
                with when(all_of(kind != EMPTY, flags < _FAILS)):  # a mask tensor does not hide a failure
                    assign(kind, minimum(kind, _kind_of(self._of_tensor(mask))))
        return kind

    def _of_blocks(self) -> Expr:
        """A block mask decides its empty and full blocks, whatever `mask_mod` says there."""
        args = self.scoring.args
        slots, heads, _, _ = args.blocks.shape
        plane = minimum(self.scoring.batch, slots - 1), minimum(self.head, heads - 1)
        rows = settled_span(self.queries.tiles(args.block_queries))
        columns = settled_span(self.keys.tiles(args.block_keys))
        flags = variable(0)
        with T.serial(rows.start, rows.stop) as row, T.serial(columns.start, columns.stop) as column:
            kind = args.blocks[(*plane, row, column)]
            assign(flags, flags | T.Select(kind == EMPTY, 0, _KEEPS) | T.Select(kind == FULL, 0, _DROPS))
        return flags

    def _of_mask_mod(self) -> Expr:
        """The flags of this member's share. Its loops have fixed lengths, and may overhang the cell."""
        rows, columns = self.team.share
        across = CELL_KEYS // columns
        moves = quotient(self.team.member, across) * rows, remainder(self.team.member, across) * columns
        corner = ScoreIndex(self.head, self.queries.start, self.keys.start).moved(*map(settled, moves))
        staged = StagedMod(self.scoring, self.scoring.variant.mask_mod)
        hoisted = HoistedMod(staged, Patch(corner, rows, columns, self.team.share))
        scoring = replace(self.scoring, hoisted_mask_mod=hoisted)

        # A partial cell needs no further look, unless a mask tensor might empty it and hide a failure.
        may_stop = not scoring.variant.has_effect(Effect.MASK_TENSOR)
        flags = variable(0)
        with T.serial(columns // _STRIP) as strip, when(flags != _KEEPS | _DROPS if may_stop else True):
            assign(flags, flags | self._of_strip(scoring, corner.moved(0, strip * _STRIP)))
        return flags

    def _of_strip(self, scoring: Scoring, corner: ScoreIndex) -> Expr:
        """The flags of `mask_mod` for this member's queries, on `_STRIP` keys."""
        rows, _ = self.team.share
        of_rows = T.alloc_local((rows,), "int32")
        with each_lane(rows) as row:
            assign(of_rows[row], 0)
        with T.serial(_STRIP) as column, when(corner.key + column < self.keys.stop), each_lane(rows) as row:
            mod = scoring.mask_mod(corner.moved(row, column))
            assign(
                of_rows[row],
                of_rows[row] | T.Select(mod.result != 0, _KEEPS, _DROPS) | mod.out_of_bounds * _FAILS,
            )
        flags = variable(0)
        with T.serial(rows) as row:
            assign(flags, flags | (of_rows[row] & -T.cast(corner.query + row < self.queries.stop, "int32")))
        return flags

    def _of_tensor(self, option: OptionalTensor) -> Expr:
        """The flags of a boolean mask. It stops reading once they make the cell partial."""
        mask = getattr(self.scoring.args, option.name)
        corner = ScoreIndex(self.head, self.queries.start, self.keys.start)
        slot, head, top, left = map(settled, self.scoring.mask_index(option, corner))
        rows = settled(minimum(self.queries.stop - self.queries.start, mask.shape[2] - top))
        columns = settled(minimum(self.keys.stop - self.keys.start, mask.shape[3] - left))
        flags = variable(0)
        with T.serial(rows) as row, when(flags != _KEEPS | _DROPS):
            kept = variable(T.uint8(0))
            with T.serial(columns) as column:
                assign(kept, kept + T.cast(mask[slot, head, top + row, left + column] != 0, "uint8"))
            assign(flags, flags | T.Select(kept == 0, 0, _KEEPS) | T.Select(kept == columns, 0, _DROPS))
        return flags


def _kind_of(flags: Expr) -> Expr:
    return T.Select(flags == _KEEPS, FULL, T.Select(flags == _DROPS, EMPTY, PARTIAL))
