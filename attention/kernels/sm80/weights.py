"""The weights kernel by mma.sync, which common/weights.py describes. A block is one worker.

Each warp has 16 whole rows of S. The next K loads while the warps work on S.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tilelang.language as T

from attention.kernels.common.bad_indices import boundaries_fall, has_valid_indices
from attention.kernels.common.gradients import Worker
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.weights import Element, Passes, Step, each_query_tile, scoring_of
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.mask_entries import KEY_AXIS, reading_along
from attention.kernels.gpu.signature import signature
from attention.kernels.sm80.operands import OWN_MEMORY, allocate, gemm_for, share
from attention.kernels.sm80.row_pointer import RowPointer
from attention.kernels.sm80.specs import MmaWeights
from attention.kernels.specs import Goal
from attention.options import CU_SEQLENS_Q
from fused_softmax.blocks import Bounds, MmaFragment, OnlineSoftmax, Tile, wait_loads
from fused_softmax.blocks.scalars import all_of
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, rolled, settled, when


def weights(spec: MmaWeights) -> PrimFunc:
    @gpu_program(signature(spec).weights(spec.goal), OWN_MEMORY)
    def weights(args: Any) -> None:
        with T.Kernel(Worker.count(args), threads=spec.threads) as block:
            _work(spec, Worker.numbered(block, args, spec.variant))

    return weights


def _work(spec: MmaWeights, worker: Worker) -> None:
    scoring = scoring_of(worker)
    is_valid = _is_valid(spec, scoring)
    with each_query_tile(worker, scoring, spec.queries) as tile:
        tile = replace(tile, scoring=reading_along(KEY_AXIS, tile.scoring))
        _MmaPasses(spec, tile, worker.split, is_valid).run(spec.goal)


def _is_valid(spec: MmaWeights, scoring: Scoring) -> Expr:
    """Whether a sequence's indices are in range, no sequences overlap, and the weights have room for it."""
    args = scoring.args
    conditions = [has_valid_indices(scoring)]
    if spec.variant.has(CU_SEQLENS_Q):
        conditions += [T.Not(boundaries_fall(each)) for each in (args.cu_seqlens_q, args.cu_seqlens_k)]
        if spec.goal is Goal.WEIGHTS:
            _, _, rows, cols = args.weights.shape
            conditions += [scoring.queries.length <= rows, scoring.keys.length <= cols]
    return settled(all_of(*conditions))


class _MmaPasses(Passes):
    def __init__(self, spec: MmaWeights, tile: QueryTile, split: Expr, is_valid: Expr) -> None:
        self._s = MmaFragment(spec.queries, spec.keys)
        super().__init__(tile, self._s, split)
        self._spec = spec
        self._is_valid = is_valid
        self._steps = KeySteps(tile, spec.keys)
        self._q = allocate(spec.tiles.q)
        self._k = allocate(spec.tiles.k)
        self._k_rows = RowPointer(self.args.k, slot=tile.scoring.keys.slot, head=tile.kv_head)
        self._s.zero()
        with when(self._steps.count > 0):
            self._q.start_load(tile.rows.of(self.args.q))

    @contextmanager
    def each_step(self) -> Iterator[Step]:
        steps = self._steps
        self._load_keys(0)
        with rolled(steps.count) as number:
            wait_loads()
            gemm_for(self._spec)(self._s, self._q, self._k, transpose_b=True, clear=True)
            T.evaluate(T.sync_threads())
            self._load_keys(number + 1)
            self.tile.score(self._s, steps.span(number), number)
            yield Step(self.tile, self._s, steps.span(number))

    @contextmanager
    def each_element(self, scores: MmaFragment) -> Iterator[Element]:
        with T.unroll(scores.layout.registers) as register:
            yield Element(scores[register], scores.layout.slot(register), scores.position(register)[1])

    def store(self, step: Step) -> None:
        """Rows of any length are not aligned for vectors. So neighbouring lanes take neighbouring keys."""
        spec = self._spec
        p = allocate(spec.tiles.p)
        share(step.scores, p)
        T.evaluate(T.sync_threads())
        rows = self.weight_rows
        rows_at_once = spec.threads // spec.keys
        first_row, column = T.get_thread_binding() // spec.keys, T.get_thread_binding() % spec.keys
        key = settled(step.keys.start + column)
        with when(key < self.args.weights.shape[3]), T.unroll(spec.queries // rows_at_once) as turn:
            row = first_row + turn * rows_at_once
            with when(row < rows.count):
                assign(self.args.weights[(*rows.index(row), key)], p.buffer[p.index(row, column)])

    def add_column_sums(self, step: Step) -> None:
        """Only one thread ever adds to a key's element, so the atomic additions keep their order."""
        keys_left = self.tile.scoring.keys.length - step.keys.start
        masses = Tile(self.args.key_masses, self.mass_index(step.keys.start), shape=(1, keys_left))
        step.scores.column_sum(Bounds(rows=self.tile.count)).atomic_add(masses)

    def check_indices(self, state: OnlineSoftmax) -> None:
        if self._is_valid is not True:
            with when(T.Not(self._is_valid)):
                state.poison()

    def _load_keys(self, number: Expr) -> None:
        with when(number < self._steps.count):
            self._k.start_load(self._k_rows.tile(self._steps.rows(number)))
