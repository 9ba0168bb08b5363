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


def stages_in(scoring: Scoring, program: str, learned: Collection[int]) -> list[Stage]:
    """The stages of a mod's steps in this kernel. Chosen queries are not consecutive."""
    return stages_of(decode(program), learned, has_diagonals=not scoring.variant.has(QUERY_POSITIONS))


class HoistedMod:
    """Emits a mod's steps that a patch's scores share. Called with a score, it returns what that one sees."""

    def __init__(self, scoring: Scoring, program: str, patch: Patch, learned: Collection[int] = ()) -> None:
        self._scoring = scoring
        self._program = program
        self._patch = patch
        self._learned = learned
        self._steps = decode(program)
        stages = stages_in(scoring, program, learned)
        self._numbers = {stage: [n for n, own in enumerate(stages) if own is stage] for stage in Stage}
        self._hoisted = set(range(len(stages))) - set(self._numbers[Stage.SCORE])
        self._used = {len(stages) - 1}  # by what is computed for each score
        for number in self._numbers[Stage.SCORE]:
            self._used.update(self._steps[number].operands)

        once = self._evaluate(Stage.TILE, patch.corner, Hoisted())
        self._once = Hoisted(self._numbers[Stage.TILE], once.values, once.elements, once.out_of_bounds)
        self._readers = {}
        for stage in (Stage.QUERY, Stage.KEY, Stage.DIAGONAL):
            if self._numbers[stage]:
                self._readers[stage] = self._fill(stage)

    def __call__(self, at: ScoreIndex) -> Hoisted:
        values, elements = dict(self._once.values), dict(self._once.elements)
        out_of_bounds = self._once.out_of_bounds
        for stage, read in self._readers.items():
            own = read(self._patch.place(stage, at))
            values |= own.values
            elements |= own.elements
            out_of_bounds |= own.out_of_bounds
        return Hoisted(self._hoisted, values, elements, out_of_bounds)

    def _fill(self, stage: Stage) -> Callable[[Expr], Hoisted]:
        """Computes a stage's arrays. Returns the function that reads them at a place."""
        patch = self._patch
        numbers = self._numbers[stage]
        with each_lane(patch.count(stage)) as lane:

            def stored(value: Expr) -> Buffer:
                array = T.alloc_local((patch.size(stage),), value.dtype)
                assign(array[lane], value)
                return array

            mod = self._evaluate(stage, patch.score_at(stage, lane), self._once._replace(out_of_bounds=0))
            values = {n: stored(mod.values[n].expr) for n in numbers if n in self._used}
            elements = {n: stored(mod.elements[n]) for n in numbers if n in mod.elements}
            faults = stored(mod.out_of_bounds) if mod.may_fail else None

        return lambda place: Hoisted(
            values={n: Value(array[place], mod.values[n].bound) for n, array in values.items()},
            elements={n: array[place] for n, array in elements.items()},
            out_of_bounds=0 if faults is None else faults[place],
        )

    def _evaluate(self, stage: Stage, at: ScoreIndex, hoisted: Hoisted) -> Evaluation:
        needed = with_operands(self._steps, self._numbers[stage])  # a diagonal needs a query and a key
        inputs = self._scoring.in_whole(at)
        return Evaluation(self._program, self._scoring.args, inputs, self._learned, hoisted, only=needed)


def _places(stage: Stage, queries: Expr, keys: Expr) -> Expr:
    return {Stage.QUERY: queries, Stage.KEY: keys, Stage.DIAGONAL: queries + keys - 1}[stage]
