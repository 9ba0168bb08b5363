"""The weights kernel on the CPU, which common/weights.py describes. As in the forward, S is transposed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tilelang.language as T
from tilelang.cpu.language import Kernel

from attention.kernels.common.gradients import Worker
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.weights import Element, Passes, Step, each_query_tile, scoring_of
from attention.kernels.cpu.mask_tiles import with_mask_tile
from attention.kernels.cpu.signature import weights_parameters
from attention.kernels.cpu.specs import CpuWeights
from attention.kernels.cpu.steps import KeySteps, gather
from attention.kernels.specs import Goal
from fused_softmax.blocks import OnlineSoftmax
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import Packer, multiply, panel_of
from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.runtime.language.tracing import Expr, PrimFunc, assign, program


def weights(spec: CpuWeights) -> PrimFunc:
    pack = Packer(spec.instructions, spec.panel_words)

    @program(weights_parameters(spec))
    def weights(args: Any) -> None:
        with Kernel(Worker.count(args)) as number, pack.in_use():
            _work(spec, pack, Worker.numbered(number, args, spec.variant))

    return weights


def _work(spec: CpuWeights, pack: Packer, worker: Worker) -> None:
    scoring = scoring_of(worker)
    if spec.goal is Goal.STATISTICS and spec.variant.has_mods:
        _zero_masses(worker, scoring)
    with each_query_tile(worker, scoring, spec.queries) as tile:
        _CpuPasses(spec, pack, tile, worker.split).run(spec.goal)


def _zero_masses(worker: Worker, scoring: Scoring) -> None:
    """To explain a mod's NaN, the plan runs the kernel again, which must not add to the first run's sums."""
    with T.serial(scoring.keys.length) as key:
        slot, row = scoring.keys.locate(key)
        assign(worker.args.key_masses[worker.split, slot, worker.first_head, row], 0.0)


class _CpuPasses(Passes):
    def __init__(self, spec: CpuWeights, pack: Packer, tile: QueryTile, split: Expr) -> None:
        self._scratch = Columns(spec.queries, spec.keys)
        super().__init__(tile, self._scratch.part(tile.count, 0), split)
        self._spec = spec
        self._pack = pack
        self._q_t = pack.as_columns(gather(self.args.q, tile.rows, spec.queries), spec.queries)(0, tile.count)

    @contextmanager
    def each_step(self) -> Iterator[Step]:
        spec, tile = self._spec, self.tile
        steps = KeySteps(tile.keys, tile.scoring.seen_keys().start, self.args.keys_per_step)
        with steps.each() as number:
            keys = steps[number]
            count = keys.stop - keys.start
            k = self._pack.along_rows(gather(self.args.k, tile.key_rows(keys), spec.keys))
            next_k = gather(self.args.k, tile.key_rows(steps.after(number)), spec.keys)
            scores = self._scratch.part(tile.count, count)
            multiply(k(0, count), self._q_t, into=panel_of(scores), prefetch=next_k)
            scoring = with_mask_tile(spec, tile.scoring, tile.head(0), tile.positions, keys)
            staged = replace(tile, scoring=scoring)
            staged.score(scores, keys, number)
            yield Step(staged, scores, keys)

    @contextmanager
    def each_element(self, scores: Columns) -> Iterator[Element]:
        with T.serial(scores.count) as column, scores.each_slot() as slot:
            yield Element(scores.buffer[column, slot], slot, column)

    def store(self, step: Step) -> None:
        scores = step.scores
        rows = gather(self.args.weights, self.weight_rows, scores.slots)
        first_column = T.address_of(self.args.weights[0, 0, 0, step.keys.start])
        arguments = first_column, start_of(rows.offsets), rows.count, scores.count
        call("unpack_columns", scores.address, scores.slots, *arguments)

    def add_column_sums(self, step: Step) -> None:
        ones = self.rows.row_values(1.0)
        with T.serial(step.scores.count) as column:
            line = T.address_of(step.scores.buffer[column, 0])
            mass = self.args.key_masses[self.mass_index(step.keys.start + column)]
            assign(mass, mass + T.call_extern("float32", "row_dot", line, start_of(ones), self.tile.count))

    def check_indices(self, state: OnlineSoftmax) -> None:
        """The plan has raised for a bad index."""
