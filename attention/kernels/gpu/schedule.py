"""Writes a packed batch's `schedule` on the GPU, so that the host never needs the lengths.

It is a bucket sort by length. Each block is one warp, and has the lengths with one number of leading zeros.
A warp reads all the sequences twice, a lane each: to count those in earlier buckets, and to write its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import tilelang.language as T

from attention.kernels.common.scoring import Scoring
from attention.kernels.common.signature import integers
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import BackwardRule, CudaSchedule, ForwardRule, ScheduleScalars
from attention.kernels.specs import Scheduled
from attention.kernels.split_kv import Arithmetic, DecodeRule, decode_tiles, part_rows
from fused_softmax.blocks import Span
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.scalars import clamp, maximum, minimum, quotient, tiles_in
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, settled, variable, when

_BUCKETS = 32  # the bits of a length
_SATURATED = 2**30 - 1  # two such sums still fit int32
_SHUFFLE_DISTANCES = (1, 2, 4, 8, 16)  # that span a warp
_IN_KERNEL = Arithmetic(minimum, maximum, quotient, T.Select, lambda value: settled(T.Cast("int32", value)))


def schedule(spec: CudaSchedule) -> PrimFunc:
    parameters = {
        **ON_GPU.schedule(),
        **ON_GPU.optional(spec.lengths),
        **integers(*ScheduleScalars._fields, *spec.rule._fields),
    }

    @gpu_program(parameters)
    def schedule(args: Any) -> None:
        with T.Kernel(_BUCKETS, threads=WARP) as bucket:
            _Sorter(spec, args).sort(bucket)

    return schedule


class _Work(NamedTuple):
    """What one sequence gives a kernel to do."""

    length: Expr  # the tokens in a task's main loop, by which sequences are sorted
    tasks: Expr  # before any split


class _Sorter:
    def __init__(self, spec: CudaSchedule, args: Any) -> None:
        self.spec = spec
        self.rule = spec.rule(*(getattr(args, name) for name in spec.rule._fields))
        # `Scoring` asks for the shapes of q and k, and for nothing else of them.
        q = SimpleNamespace(shape=[args.q0, args.q1, args.q2])
        k = SimpleNamespace(shape=[args.k0, args.k1, args.k2])
        self.args = SimpleNamespace(**vars(args), q=q, k=k)
        self.lane = T.get_thread_binding()

    def sort(self, bucket: Expr) -> None:
        args, rule = self.args, self.rule
        rows, tasks, parts = variable(0), variable(0), variable(0)  # of the sequences that come before
        split_length = self._split_length(rule) if isinstance(rule, DecodeRule) else None
        for writes in (False, True):
            with self._each_sequence() as (scoring, exists):
                queries = scoring.queries
                work = self._work(scoring)
                own_bucket = T.clz(work.length | 1)
                is_counted = own_bucket == bucket if writes else own_bucket < bucket
                counted = settled(T.Cast("int32", exists & is_counted))
                splits = 1
                if isinstance(rule, DecodeRule):
                    splits = settled(
                        rule.splits(_IN_KERNEL, queries.length, work.length, work.tasks, split_length)
                    )
                row = self._claim(rows, counted)
                tasks_before = self._claim(tasks, counted * work.tasks * splits)
                first_part = self._claim(parts, counted * part_rows(_IN_KERNEL, splits, queries.length))
                if writes:
                    entry = Scheduled(
                        sequence=scoring.batch,
                        tasks_before=minimum(tasks_before, args.tasks),
                        splits=splits,
                        first_part=first_part,
                        first_query=queries.start,
                        queries=queries.length,
                    )
                    with when(counted != 0):
                        self._write(row, entry)
        with when((bucket == _BUCKETS - 1) & (self.lane == 0)):
            self._write(args.batch, Scheduled(0, minimum(tasks, args.tasks)))

    def _work(self, scoring: Scoring) -> _Work:
        args, rule = self.args, self.rule
        queries, keys = scoring.queries.length, scoring.keys.length
        if isinstance(rule, BackwardRule):
            return _Work(queries, settled(minimum(tiles_in(keys, args.size), rule.max_tiles)))
        if isinstance(rule, ForwardRule):
            return _Work(keys, settled(T.Select(queries > rule.decoded, tiles_in(queries, args.size), 0)))
        seen = scoring.keys_seen_by(Span(0, queries))
        kv_heads = args.k.shape[2]
        group = quotient(args.q.shape[2], kv_heads)
        tiles = decode_tiles(_IN_KERNEL, queries * group, kv_heads, args.size)
        length = settled(maximum(seen.stop - seen.start, 0))
        return _Work(length, settled(rule.tasks(_IN_KERNEL, queries, tiles)))

    def _split_length(self, rule: DecodeRule) -> Expr:
        """Returns the keys per split. Every warp sums the whole batch's work for it."""
        total = variable(T.int64(0))
        with self._each_sequence() as (scoring, exists):
            work = self._work(scoring)
            assign(total, total + T.Cast("int64", T.Select(exists, work.length, 0)) * work.tasks)
        for distance in _SHUFFLE_DISTANCES:
            assign(total, total + T.shfl_xor(total, distance))
        return settled(rule.split_length(_IN_KERNEL, total))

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
        for distance in _SHUFFLE_DISTANCES:
            earlier = settled(T.shfl_up(up_to_here, distance))
            assign(up_to_here, minimum(up_to_here + T.Select(self.lane >= distance, earlier, 0), _SATURATED))
        earlier = settled(T.shfl_up(up_to_here, 1))
        before = settled(minimum(total + T.Select(self.lane > 0, earlier, 0), _SATURATED))
        assign(total, minimum(total + T.shfl_sync(up_to_here, WARP - 1), _SATURATED))
        return before

    def _write(self, row: Expr, values: Scheduled) -> None:
        for column, value in enumerate(values):
            T.buffer_store(self.args.schedule, value, [row, column])
