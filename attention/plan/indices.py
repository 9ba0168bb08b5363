"""Checks where a call will read and write, before it does, on a target that `checks_values`.

On a GPU that would cost a sync, so its kernels stay in bounds and give NaN instead.
"""

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attention.options import Mask
from attention.plan.lengths import LengthReader, Sequences, out_of_range
from attention.plan.overlap import (
    Extent,
    check_pages_apart,
    check_slots_apart,
    check_values_apart,
    pages_between,
)
from attention.plan.workload import Workload
from attention.problem import first_visible_key, is_banded
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors
from fused_softmax.runtime.targets import Target


def checking_indices(target: Target, work: Workload, plan: Plan) -> Plan:
    """Returns a plan that first raises for a bad value in an index tensor, if the target may look."""
    if not (target.checks_values and work.length_tensors):
        return plan
    table = work.lengths.block_table
    pages, page_size, _, _ = work.k.shape
    return CheckedPlan(
        plan=plan,
        read_lengths=LengthReader.of(work),
        slots=pages if table is None else table.shape[0],
        has_pages=table is not None and work.capacity > 0 and not work.is_sparse,  # key lists check theirs
        pages=pages,
        page_size=page_size,
        appends=work.appended > 0,
        mask=work.problem.mask,
        rotates_each_query=is_banded(work.problem.mask),
    )


@dataclass(frozen=True)
class CheckedPlan:
    """Raises for a bad value in an index tensor, and otherwise runs `plan`."""

    plan: Plan
    read_lengths: LengthReader
    slots: int  # that `cache_batch_idx` chooses among
    has_pages: bool
    pages: int
    page_size: int
    appends: bool
    mask: Mask
    rotates_each_query: bool  # to its own position. Otherwise all have the first new key's

    def __call__(self, tensors: Tensors) -> Any:
        sequences = self.read_lengths(tensors)
        if "cos" in tensors:
            self._check_rotary(sequences, len(tensors["cos"]), tensors.get("rotary_seqlens"))
        slots = None
        if "cache_batch_idx" in tensors:
            slots = _below("cache_batch_idx", tensors["cache_batch_idx"].tolist(), self.slots)
        may_share_slots = self.appends and slots is not None
        if may_share_slots or self.has_pages:
            extents = self._extents(sequences, slots)
            if may_share_slots:
                check_slots_apart(extents)
            if self.has_pages:
                self._check_pages(tensors, extents)
        return self.plan(tensors)

    def _check_rotary(self, sequences: Sequences, positions: int, rotary_seqlens: Tensor | None) -> None:
        starts = sequences.cached
        if rotary_seqlens is not None:
            starts = _below("rotary_seqlens", rotary_seqlens.tolist(), positions + 1)
        rotated = sequences.queries
        if not self.rotates_each_query:
            rotated = [min(count, 1) for count in rotated]
        new_positions = map(max, sequences.appended, rotated)
        needed = max(map(operator.add, starts, new_positions), default=0)
        if needed > positions:
            raise ValueError(f"rotary_cos has {positions} positions: extend it to {needed}")

    def _extents(self, sequences: Sequences, slots: list[int] | None) -> list[Extent]:
        extents = []
        for number, (queries, start, cached, appended) in enumerate(zip(*sequences, strict=True)):
            slot = number if slots is None else slots[number]
            stop = cached + appended
            first_seen = start + first_visible_key(self.mask, stop - start - queries)
            extents.append(Extent(slot, start, max(start, min(first_seen, cached)), cached, stop))
        return extents

    def _check_pages(self, tensors: Tensors, extents: list[Extent]) -> None:
        used = [self._used_pages(tensors["block_table"], extent) for extent in extents]
        if not self.appends:
            return
        check_pages_apart(extents, used, self.page_size)
        shift = pages_between(tensors["k"], tensors["v"])
        if not shift:
            return
        appended: set[int] = set()
        for extent, pages in zip(extents, used, strict=True):
            if extent.cached < extent.stop:
                first_column = extent.cached // self.page_size
                appended.update(page for column, page in pages.items() if column >= first_column)
        check_values_apart({page for pages in used for page in pages.values()}, appended, shift)

    def _used_pages(self, table: Tensor, extent: Extent) -> dict[int, int]:
        """Returns the pages that a sequence sees or appends to, by column. The others may be anything."""
        if extent.first_used >= extent.stop:
            return {}
        first = extent.first_used // self.page_size
        last = (extent.stop - 1) // self.page_size
        used = table[extent.slot, first : last + 1].tolist()
        return dict(enumerate(_below("block_table", used, self.pages), first))


def _below(name: str, indices: list[int], count: int) -> list[int]:
    """Returns `indices`, once it has checked that each is one of `count`."""
    if indices:
        for index in (min(indices), max(indices)):
            if not 0 <= index < count:
                raise out_of_range(name, index, count - 1)
    return indices
