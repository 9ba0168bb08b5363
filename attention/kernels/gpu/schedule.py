"""Writes a packed batch's `schedule` on the GPU, so that the host never needs the lengths.

It is a bucket sort by length, with a warp for each power of two. plan/cpu.py does the same for the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import tilelang.language as T

from attention.kernels.common.scoring import Scoring
from attention.kernels.common.signature import Declarer, integers
from attention.kernels.specs import CudaSchedule, Scheduled
from fused_softmax.blocks import Span
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import clamp, maximum, minimum, quotient, tiles_in
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, settled, variable, when

_BUCKETS = 32
_SATURATED = 2**30 - 1


def schedule(spec: CudaSchedule) -> PrimFunc:
    """A tile has `size` rows, and all the tasks are at most `tasks`."""
    declare = Declarer(on_cpu=False)
    parameters = declare.schedule() | integers("q0 q1 q2 k0 k1 k2") | declare.optional(spec.lengths)
    own = {"forward": "decoded", "backward": "most_tiles"}.get(spec.scheduled)
    own = own or "decoded splittable most_splits wanted_tasks keys_per_split"

    @gpu_program(parameters | integers(f"batch appended left right size tasks {own}"))
    def schedule(args: Any) -> None:
        with T.Kernel(_BUCKETS, threads=WARP) as bucket:
            _Sorter(spec, args).sort(bucket)

    return schedule


class _Sorter:
    def __init__(self, spec: CudaSchedule, args: Any) -> None:
        # Of q and k, only the first three sizes are passed.
        shapes = {x: SimpleNamespace(shape=[getattr(args, f"{x}{axis}") for axis in range(3)]) for x in "qk"}
        self.spec, self.args, self.lane = (
            spec,
            SimpleNamespace(**vars(args), **shapes),
            T.get_thread_binding(),
        )

    def sort(self, bucket: Expr) -> None:
        args, rows, tasks, parts = self.args, variable(0), variable(0), variable(0)
        keys_per_split = self._keys_per_split() if self.spec.scheduled == "decode" else None
        for writes in (False, True):  # the first pass counts the sequences in earlier buckets
            with self._each_sequence() as (scoring, exists):
                steps, own_tasks = self._work(scoring)
                zeros, queries = T.clz(steps | 1), scoring.queries
                counts = settled(T.Cast("int32", exists & (zeros == bucket if writes else zeros < bucket)))
                splits = 1
                if keys_per_split is not None:
                    most = T.Select(
                        (own_tasks > 0) & (queries.length <= args.splittable), args.most_splits, 1
                    )
                    splits = settled(clamp(quotient(steps, keys_per_split), 1, most))
                own_parts = counts * T.Select(splits > 1, splits * queries.length, 0)
                row, before, first_part = (
                    self._claim(*pair)
                    for pair in ((rows, counts), (tasks, counts * own_tasks * splits), (parts, own_parts))
                )
                if writes:
                    with when(counts != 0):
                        place = queries.start, queries.length
                        self._write(
                            row,
                            Scheduled(
                                scoring.batch, minimum(before, args.tasks), splits, first_part, 1, *place
                            ),
                        )
        with when((bucket == _BUCKETS - 1) & (self.lane == 0)):
            self._write(args.batch, Scheduled(0, minimum(tasks, args.tasks)))

    def _work(self, scoring: Scoring) -> tuple[Expr, Expr]:
        """The tokens in a task's main loop, and how many tasks the sequence has before any split."""
        args, queries, keys = self.args, scoring.queries.length, scoring.keys.length
        if self.spec.scheduled == "backward":
            return queries, settled(minimum(tiles_in(keys, args.size), args.most_tiles))
        if self.spec.scheduled == "forward":
            return keys, settled(T.Select(queries > args.decoded, tiles_in(queries, args.size), 0))
        seen, kv_heads = scoring.keys_seen_by(Span(0, queries)), args.k.shape[2]
        tiles = kv_heads * tiles_in(queries * quotient(args.q.shape[2], kv_heads), args.size)
        return settled(maximum(seen.stop - seen.start, 0)), settled(
            T.Select(queries <= args.decoded, tiles, 0)
        )

    def _keys_per_split(self) -> Expr:
        """So many that there are `wanted_tasks` of equal length. With none wanted, the fewest allowed."""
        args, total = self.args, variable(T.int64(0))
        with self._each_sequence() as (scoring, exists):
            steps, tasks = self._work(scoring)
            assign(total, total + T.Cast("int64", T.Select(exists, steps, 0)) * tasks)
        for distance in (1, 2, 4, 8, 16):
            assign(total, total + T.shfl_xor(total, distance))
        share = settled(T.Cast("int32", minimum(tiles_in(total, maximum(args.wanted_tasks, 1)), 2**30)))
        return settled(maximum(T.Select(args.wanted_tasks > 0, share, 0), args.keys_per_split))

    @contextmanager
    def _each_sequence(self) -> Iterator[tuple[Scoring, Expr]]:
        """A loop in which each lane has a sequence, and whether that one exists."""
        with T.serial(tiles_in(self.args.batch, WARP)) as chunk:
            number = settled(chunk * WARP + self.lane)
            safe = settled(minimum(number, self.args.batch - 1))
            yield Scoring.of(self.args, self.spec.lengths, safe), number < self.args.batch

    def _claim(self, total: Expr, own: Expr) -> Expr:
        """Adds every lane's `own` to `total`, and returns the sum before this lane's.

        Sums saturate, which only those of overlapping sequences reach.
        """
        own = settled(clamp(own, 0, _SATURATED))
        up_to_here = variable(own)
        for distance in (1, 2, 4, 8, 16):
            earlier = settled(T.shfl_up(up_to_here, distance))
            assign(up_to_here, minimum(up_to_here + T.Select(self.lane >= distance, earlier, 0), _SATURATED))
        earlier = settled(T.shfl_up(up_to_here, 1))
        before = settled(minimum(total + T.Select(self.lane > 0, earlier, 0), _SATURATED))
        assign(total, minimum(total + T.shfl_sync(up_to_here, WARP - 1), _SATURATED))
        return before

    def _write(self, row: Expr, values: Scheduled) -> None:
        for column, value in enumerate(values):
            T.buffer_store(self.args.schedule, value, [row, column])
