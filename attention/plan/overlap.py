"""Finds the appends that would write over cached tokens, or over each other.

Caches that share memory are found on every device, from their addresses. Slots and pages that are named twice
are found only on the CPU, from the index tensors' values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Extent(NamedTuple):
    """One sequence's positions in its row of the cache, or of `block_table`."""

    slot: int
    start: int  # after the left padding
    first_used: int  # the first that a query sees or that is appended
    cached: int  # the first that is appended
    stop: int


class _Run(NamedTuple):
    """The rows of one page that a sequence has through one column of `block_table`."""

    sequence: int
    column: int
    rows: range


def check_distinct_elements(name: str, x: Tensor) -> None:
    """Raises unless each of a tensor's elements has memory of its own."""
    if not x.numel():
        return
    reach = 0  # the greatest offset along the axes with smaller strides
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"{name} is expanded or overlaps itself, so it takes no append: clone it")
        reach += (size - 1) * stride


def share_an_element(a: Tensor, b: Tensor, distance: int) -> bool:
    """Whether tensors of these shapes and strides overlap, if `b` starts `distance` elements after `a`."""
    # An element of both has sum(stride * multiple) == distance, where a multiple is a's index less b's.
    lowest: dict[int, int] = defaultdict(int)
    highest: dict[int, int] = defaultdict(int)
    for stride, size in zip(a.stride(), a.shape, strict=True):
        highest[stride] += size - 1
    for stride, size in zip(b.stride(), b.shape, strict=True):
        lowest[stride] -= size - 1

    def is_reached(rest: int, strides: list[int]) -> bool:
        if not strides:
            return rest == 0
        stride, *smaller = strides
        min_rest = sum(each * lowest[each] for each in smaller)
        max_rest = sum(each * highest[each] for each in smaller)
        first = max(lowest[stride], -((max_rest - rest) // stride))
        last = min(highest[stride], (rest - min_rest) // stride)
        return any(is_reached(rest - multiple * stride, smaller) for multiple in range(first, last + 1))

    return is_reached(distance, sorted({*lowest, *highest} - {0}, reverse=True))


def pages_between(k: Tensor, v: Tensor) -> int:
    """Returns `n` if page `p` of `v` is page `p + n` of `k`, and otherwise 0.

    transformers keeps keys and values in such views of one pool, and its tables skip the values' pages.
    """
    page_bytes = k.stride(0) * k.element_size()
    if k.stride() != v.stride() or not page_bytes:
        return 0
    pages, rest = divmod(v.data_ptr() - k.data_ptr(), page_bytes)
    return 0 if rest else pages


def check_values_apart(used: set[int], appended: set[int], shift: int) -> None:
    """Raises if a page that is appended to holds both keys and values. `shift` is from `pages_between`."""
    for page in used:
        if page + shift in used and appended & {page, page + shift}:
            raise ValueError(
                f"k_cache and v_cache overlap, so that the values of page {page} are the keys of page "
                f"{page + shift}: use only one of the two, or pass separate caches"
            )


def check_slots_apart(extents: Sequence[Extent]) -> None:
    """Raises if a sequence appends among the tokens of another with the same slot."""
    by_slot: dict[int, list[Extent]] = defaultdict(list)
    for extent in extents:
        for other in by_slot[extent.slot]:
            for writer, owner in ((extent, other), (other, extent)):
                if _intersect(range(writer.cached, writer.stop), range(owner.start, owner.stop)):
                    raise ValueError(
                        f"cache_batch_idx repeats slot {extent.slot} in an append: give each sequence its own"
                    )
        by_slot[extent.slot].append(extent)


def check_pages_apart(extents: Sequence[Extent], pages: Sequence[dict[int, int]], page_size: int) -> None:
    """Raises if an append to a page would write over a token that is in use.

    `pages` has, per sequence, the page of each column that it uses.
    Sequences may share pages that they only read. One may also read a prefix that another is appending.
    """
    appends: dict[int, list[_Run]] = defaultdict(list)  # by page
    for sequence, extent in enumerate(extents):
        for run in _runs(sequence, range(extent.cached, extent.stop), page_size):
            others = appends[pages[sequence][run.column]]
            if any(_intersect(run.rows, other.rows) for other in others):
                raise ValueError("block_table has two tokens appended to one place: copy a shared page first")
            others.append(run)

    for sequence, extent in enumerate(extents):
        written = {column: page for column, page in pages[sequence].items() if page in appends}
        for column, page in written.items():
            held = _run(sequence, column, range(extent.first_used, extent.cached), page_size)
            for append in appends[page]:
                if _intersect(held.rows, append.rows) and not _is_prefix_in_making(held, append, pages):
                    raise ValueError(
                        f"block_table has sequence {append.sequence} append to page {page}, over cached "
                        f"tokens of sequence {sequence}: give it a free page, or a copy of a shared one"
                    )


def _is_prefix_in_making(held: _Run, append: _Run, pages: Sequence[dict[int, int]]) -> bool:
    """Whether the tokens that one sequence counts as cached can be those that another appends now.

    They then have the same positions, follow the same pages, and end no later than the append does.
    """
    reader, writer = pages[held.sequence], pages[append.sequence]
    if held.column != append.column or held.rows.stop > append.rows.stop:
        return False
    return all(reader[column] == writer[column] for column in reader.keys() & writer if column < held.column)


def _runs(sequence: int, positions: range, page_size: int) -> Iterator[_Run]:
    if positions:
        for column in range(positions[0] // page_size, positions[-1] // page_size + 1):
            yield _run(sequence, column, positions, page_size)


def _run(sequence: int, column: int, positions: range, page_size: int) -> _Run:
    first = column * page_size
    rows = range(max(positions.start - first, 0), min(positions.stop - first, page_size))
    return _Run(sequence, column, rows)


def _intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
