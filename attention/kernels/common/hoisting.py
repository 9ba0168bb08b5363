"""Computes a mod's steps once per tile, query, key or diagonal, where mods/stages.py finds that enough.

The values that later steps use go to small arrays. What is left for each score is usually a few comparisons
or additions of those arrays' elements, which g++ vectorises. A tile's diagonals are numbered from its corner:

    query  0  1  2  3
    key 0  2  3  4  5
    key 1  1  2  3  4
    key 2  0  1  2  3
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import itemgetter

import tilelang.language as T

from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.mods.codegen import Evaluation, Hoisted
from attention.mods.program import decode
from attention.mods.stages import Stage, stages_of, with_operands
from attention.options import QUERY_POSITIONS
from fused_softmax.formulas.evaluator import Value
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, each_lane


@dataclass(frozen=True)
class Patch:
    """One head's scores from `corner` on: `queries` by `keys`, and never more than `capacity`."""

    corner: ScoreIndex
    queries: Expr
    keys: Expr
    capacity: tuple[int, int]

    def size(self, stage: Stage) -> int:
        """The max number of places in a stage's arrays."""
        return _places(stage, *self.capacity)

    def count(self, stage: Stage) -> Expr:
        return _places(stage, self.queries, self.keys)

    def place(self, stage: Stage, at: ScoreIndex) -> Expr:
        """Where a score's value is in a stage's arrays."""
        row, column = at.query - self.corner.query, at.key - self.corner.key
        return {Stage.QUERY: row, Stage.KEY: column, Stage.DIAGONAL: row - column + self.keys - 1}[stage]

    def score_at(self, stage: Stage, place: Expr) -> ScoreIndex:
        """A score with that place. A diagonal's may lie outside the patch."""
        moves = {Stage.QUERY: (place, 0), Stage.KEY: (0, place), Stage.DIAGONAL: (place, self.keys - 1)}
        return self.corner.moved(*moves[stage])


class StagedMod:
    """One of a kernel's mods, and the `stages` of its steps."""

    def __init__(self, scoring: Scoring, program: str, learned: Collection[int] = ()) -> None:
        self._scoring = scoring
        self._program = program
        self._learned = learned
        self.steps = decode(program)
        has_diagonals = not scoring.variant.has(QUERY_POSITIONS)  # chosen queries are not consecutive
        self.stages = stages_of(self.steps, learned, has_diagonals=has_diagonals)

    def numbers(self, stage: Stage) -> list[int]:
        """The numbers of a stage's steps."""
        return [number for number, own in enumerate(self.stages) if own is stage]

    def evaluate(self, stage: Stage, at: ScoreIndex, hoisted: Hoisted | None = None) -> Evaluation:
        """Emits a stage's steps for one score, and the earlier ones that they need."""
        needed = with_operands(self.steps, self.numbers(stage))
        inputs = self._scoring.in_whole(at)
        return Evaluation(self._program, self._scoring.args, inputs, self._learned, hoisted, only=needed)


class StageArrays:
    """Stores what the scores need of a stage's steps, in arrays of `size`. Make it in a loop over `place`."""

    def __init__(self, mod: StagedMod, stage: Stage, done: Evaluation, place: Expr, size: int) -> None:
        def stored(value: Expr) -> Buffer:
            array = T.alloc_local((size,), value.dtype)
            assign(array[place], value)
            return array

        used = {len(mod.steps) - 1}
        for number in mod.numbers(Stage.SCORE):
            used.update(mod.steps[number].operands)
        self._numbers = mod.numbers(stage)
        self._bounds = {number: value.bound for number, value in done.values.items()}
        self._values = {n: stored(done.values[n].expr) for n in self._numbers if n in used}
        self._elements = {n: stored(done.elements[n]) for n in self._numbers if n in done.elements}
        self._faults = stored(done.out_of_bounds) if done.may_fail else None

    def read(self, entry_of: Callable[[Buffer], Expr]) -> Hoisted:
        """The stage's steps for the score that has `entry_of` each array."""
        return Hoisted(
            steps=self._numbers,
            values={n: Value(entry_of(array), self._bounds[n]) for n, array in self._values.items()},
            elements={n: entry_of(array) for n, array in self._elements.items()},
            out_of_bounds=0 if self._faults is None else entry_of(self._faults),
        )


class HoistedMod:
    """Emits the steps that a patch's scores share. Called with a score, it returns that one's values."""

    def __init__(self, mod: StagedMod, patch: Patch) -> None:
        self._patch = patch
        once = mod.evaluate(Stage.TILE, patch.corner)
        self._once = Hoisted(mod.numbers(Stage.TILE), once.values, once.elements, once.out_of_bounds)
        self._arrays = {}
        for stage in filter(mod.numbers, (Stage.QUERY, Stage.KEY, Stage.DIAGONAL)):
            with each_lane(patch.count(stage)) as lane:
                done = mod.evaluate(stage, patch.score_at(stage, lane), self._once._replace(out_of_bounds=0))
                self._arrays[stage] = StageArrays(mod, stage, done, lane, patch.size(stage))

    def __call__(self, at: ScoreIndex) -> Hoisted:
        hoisted = self._once
        for stage, arrays in self._arrays.items():
            hoisted = hoisted.joined(arrays.read(itemgetter(self._patch.place(stage, at))))
        return hoisted


def _places(stage: Stage, queries: Expr, keys: Expr) -> Expr:
    return {Stage.QUERY: queries, Stage.KEY: keys, Stage.DIAGONAL: queries + keys - 1}[stage]
