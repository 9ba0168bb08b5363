"""Combines states across the lanes that share a row, for any number of lanes.

A row is `width` adjacent threads. With a `stride`, that many rows are interleaved.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.blocks.lanes import WARP, Lanes, Scope, lane
from fused_softmax.blocks.states import Combine, State, States, choose
from fused_softmax.runtime.language.inline_ptx import asm
from fused_softmax.runtime.language.tracing import Expr, paths_by_thread, when

# Every lane reads up to so many partial results itself. Another level of the tree would cost more.
_READ_BY_ALL = 4


def all_reduce(states: States, combine: Combine, width: int, stride: int = 1) -> None:
    """Gives each lane the combination of `states` over its row."""
    if width == 1:
        return
    paths = paths_by_thread()
    rows = _partition(len(paths), width * stride)
    if max(row.scope for row in rows) > Scope.WARP:
        require_block_together(rows)
        group = _shuffled_lanes(width, stride)
        _butterfly(states, combine, group, stride, _member_mask(paths, math.gcd(width * stride, WARP)))
        _shared_tree(states, combine, width // group, group, stride)
        return
    _require_together(paths, rows, "a shuffle")
    in_warp = _butterfly if (width * stride).bit_count() == 1 else _tree_and_broadcast
    in_warp(states, combine, width, stride, _member_mask(paths, width * stride))


def exclusive_scan(states: States, combine: Combine, identity: State, width: int, stride: int = 1) -> States:
    """Leaves in `states` the combination over the earlier lanes of the row, and returns that over all.

    The whole block must call it, and `width` must be a power of two or fill whole warps.
    """
    thread = T.get_thread_binding()
    totals = States.filled(identity, states.slots)
    group = _shuffled_lanes(width, stride)
    place = thread // stride % group
    with T.unroll(states.slots) as slot:
        for distance in [1 << level for level in range(group.bit_length() - 1)]:
            earlier = _from_lane(states[slot], thread - T.min(place, distance) * stride)
            states[slot] = choose(place >= distance, combine(earlier, states[slot]), states[slot])
        totals[slot] = _from_lane(states[slot], thread + (group - 1 - place) * stride)
        states[slot] = choose(
            place > 0, _from_lane(states[slot], thread - T.min(place, 1) * stride), identity
        )
    if group < width:
        partials = _Partials(totals, width // group, group, stride)
        with T.unroll(states.slots) as slot:
            totals[slot] = identity
            with T.serial(width // group) as part:
                with when(part == partials.own):
                    states[slot] = combine(totals[slot], states[slot])
                totals[slot] = combine(totals[slot], partials[slot, part])
    return totals


class Votes(NamedTuple):
    """For how many lanes of a group a condition holds."""

    before: Expr  # among those before the calling one
    total: Expr


def warp_vote(condition: Expr) -> Votes:
    """Counts the lanes of the warp for which a condition holds. The whole warp must call it."""
    require_warps_together("a vote")
    ballot = "{ .reg .pred holds; setp.ne.s32 holds, $0, 0; vote.sync.ballot.b32 $r, holds, 0xffffffff; }"
    bits = asm(ballot, condition, result="uint32")
    earlier_lanes = (T.uint32(1) << T.cast(lane(), "uint32")) - T.uint32(1)
    before, total = (
        asm("popc.b32 $r, $0;", each, result="int32", pure=True) for each in (bits & earlier_lanes, bits)
    )
    return Votes(before, total)


def require_block_together(groups: list[Lanes]) -> None:
    """Refuses a barrier unless a fixed range of whole warps, with whole `groups`, reaches it."""
    paths = paths_by_thread()
    arriving = [thread for thread, path in enumerate(paths) if path is not None]
    span = [Lanes(arriving[-1] - arriving[0] + 1, arriving[0])] if arriving else []
    _require_together(paths, [*groups, *_partition(len(paths), WARP), *span], "a barrier")


def require_warps_together(collective: str) -> None:
    """Refuses a vote among all lanes of a warp, unless whole warps reach it."""
    paths = paths_by_thread()
    if len(paths) % WARP:
        raise ValueError(f"{collective} needs whole warps: make the kernel's threads a multiple of {WARP}")
    _require_together(paths, _partition(len(paths), WARP), collective)


def _shuffled_lanes(width: int, stride: int) -> int:
    """Returns the size of the largest group of a row's lanes that splits no row and no warp."""
    return math.gcd(width, WARP // stride) if WARP % stride == 0 else 1


def _partition(threads: int, size: int) -> list[Lanes]:
    return [Lanes(min(size, threads - first), first) for first in range(0, threads, size)]


def _first_divided(paths: Sequence[object], groups: Iterable[Lanes]) -> Lanes | None:
    """Returns the first of `groups` whose threads do not all take the same path, if any."""
    return next((group for group in groups if len({paths[thread] for thread in group}) > 1), None)


def _require_together(paths: Sequence[object], groups: Iterable[Lanes], collective: str) -> None:
    group = _first_divided(paths, groups)
    if group is not None:
        raise ValueError(
            f"only some of threads {group.offset} to {group.last} would reach {collective} that needs all: "
            "move the call out of the branch or loop that depends on the thread, and mask the values"
        )


def _member_mask(paths: Sequence[object], width: int) -> Expr:
    """A shuffle's mask: the whole warp if it arrives together, which is fastest, or else the lane's row."""
    if len(paths) % WARP == 0 and not _first_divided(paths, _partition(len(paths), WARP)):
        return T.uint32(Lanes(WARP).member_mask)
    first = T.get_thread_binding() // width * width % WARP
    return T.uint32(Lanes(width).member_mask) << T.cast(first, "uint32")


def _from_lane(state: State, thread: Expr, members: Expr = 2**WARP - 1) -> State:
    return tuple(T.bind(T.shfl_sync(value, thread % WARP, mask=members)) for value in state)


def _butterfly(states: States, combine: Combine, width: int, stride: int, members: Expr) -> None:
    for distance in [(stride * width) >> level for level in range(1, width.bit_length())]:
        with T.unroll(states.slots) as slot:
            other = tuple(T.bind(T.shfl_xor(value, distance, mask=members)) for value in states[slot])
            states[slot] = combine(states[slot], other)


def _tree_and_broadcast(states: States, combine: Combine, width: int, stride: int, members: Expr) -> None:
    """An all-reduce for a width that is no power of two, where a butterfly would count some lanes twice."""
    place = T.get_thread_binding() // stride % width
    first = T.get_thread_binding() - place * stride
    for distance in [1 << level for level in reversed(range(width.bit_length()))]:
        with T.unroll(states.slots) as slot:
            other = _from_lane(states[slot], first + T.min(place + distance, width - 1) * stride, members)
            states[slot] = choose(place + distance < width, combine(states[slot], other), states[slot])
    with T.unroll(states.slots) as slot:
        states[slot] = _from_lane(states[slot], first, members)


def _shared_tree(states: States, combine: Combine, parts: int, group: int, stride: int) -> None:
    """Folds the upper half of the partial results onto the lower, whatever their number."""
    partials = _Partials(states, parts, group, stride)
    while parts > _READ_BY_ALL:
        half = -(-parts // 2)
        with when(T.And(partials.leads, partials.own + half < parts)), T.unroll(states.slots) as slot:
            partials[slot, partials.own] = combine(
                partials[slot, partials.own], partials[slot, partials.own + half]
            )
        T.evaluate(T.sync_threads())
        parts = half
    with T.unroll(states.slots) as slot:
        states[slot] = partials[slot, 0]
        with T.unroll(1, parts) as part:
            states[slot] = combine(states[slot], partials[slot, part])


class _Partials:
    """Publishes in shared memory the states of each row's `parts` groups of lanes. Index it (slot, part)."""

    def __init__(self, states: States, parts: int, group: int, stride: int) -> None:
        thread = T.get_thread_binding()
        self.own = thread // (stride * group) % parts  # the calling thread's part
        self.leads = thread // stride % group == 0  # whether it writes for that part
        self._first = thread // (stride * group * parts) * (stride * parts) + thread % stride
        self._stride = stride
        self._per_slot = T.get_thread_extent() // group
        size = states.slots * self._per_slot
        self._shared = States(tuple(T.alloc_shared((size,), buffer.dtype) for buffer in states.buffers))
        T.evaluate(T.sync_threads())  # in a loop, others may still be reading the last round
        with when(self.leads), T.unroll(states.slots) as slot:
            self[slot, self.own] = states[slot]
        T.evaluate(T.sync_threads())

    def __getitem__(self, index: tuple[Expr, Expr]) -> State:
        return self._shared[self._offset(*index)]

    def __setitem__(self, index: tuple[Expr, Expr], state: State) -> None:
        self._shared[self._offset(*index)] = state

    def _offset(self, slot: Expr, part: Expr) -> Expr:
        return slot * self._per_slot + self._first + part * self._stride
