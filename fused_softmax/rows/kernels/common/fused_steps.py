"""Emits a fused function's steps: for an element of the tile, for a row, or at the column of a gather."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.blocks.online_softmax import OnlineSoftmax, Totals
from fused_softmax.blocks.reducers import Element
from fused_softmax.blocks.scalars import clamp
from fused_softmax.blocks.states import State
from fused_softmax.formulas.evaluator import Evaluator, Value, unfused
from fused_softmax.formulas.expressions import constant
from fused_softmax.formulas.steps import Step
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.fused import FusedOperation, number_name
from fused_softmax.rows.programs.program import REDUCTIONS, is_real, reached
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

_FREE_STEPS = ("number", "constant", "count")  # holding one for each row would save nothing
_MAX_TILE_COLUMN = 2**30


class Normalised(NamedTuple):
    """An online softmax that has seen whole rows."""

    state: OnlineSoftmax
    totals: Totals
    kept: Callable[[Element], Expr] | None  # reads its exponentials, if the tile still has them
    rescale: Buffer | None  # the factor that those need, if parts of the row were merged


class _Place(NamedTuple):
    """Where steps are evaluated. A value per element needs either `element` or `column`."""

    slot: Expr
    element: Element | None = None  # of the loaded tile
    column: Expr = None  # anywhere in the row, so that its inputs come from memory


class Steps:
    """A program's steps, with the values per row that the kernel has found so far."""

    def __init__(self, tile: RowTile, operation: FusedOperation) -> None:
        self.program = operation.program
        self._tile = tile
        self._operation = operation
        self._has_columns = self.program.with_columns()
        self._kept = None if tile.streams else operation.kept
        self._is_keeping = False  # whether any pass has kept that step's elements
        self._has_kept = False  # whether a finished one has
        self._held: dict[int, Callable[[Expr], Value]] = {}  # by step, from a slot to its value
        self._reductions: dict[int, Callable[[Expr], Expr]] = {}
        self._softmaxes: dict[int, Normalised] = {}  # by the step that is their input
        self._factors: dict[int, Buffer] = {}  # likewise: from exponentials to probabilities

    def add_reduction(self, index: int, result: Callable[[Expr], Expr]) -> None:
        self._reductions[index] = result

    def add_softmax(self, scores: int, softmax: Normalised) -> None:
        def factor(slot: Expr) -> State:
            normaliser = softmax.totals.normaliser[slot] + self._nan_if_infinite(softmax, slot)
            needs_rescale = softmax.kept is not None and softmax.rescale is not None
            return (normaliser * softmax.rescale[slot] if needs_rescale else normaliser,)  # type: ignore[index]

        self._softmaxes[scores] = softmax
        (self._factors[scores],) = self._tile.map(factor).buffers

    def prepare(self, roots: Sequence[int]) -> None:
        """Starts a pass over these steps' elements: computes the values per row that they need."""
        self._has_kept = self._is_keeping
        needed = reached(
            roots, lambda index: self.program.steps[index].operands if self._has_columns[index] else ()
        )
        rows = [
            index
            for index in needed
            if not (
                self._has_columns[index] or index in self._held or self.program.steps[index].op in _FREE_STEPS
            )
        ]
        if not rows:
            return
        bounds: list[float] = []

        def row_values(slot: Expr) -> State:
            values = self._evaluate(rows, _Place(slot))
            bounds.extend(value.bound for value in values)
            return tuple(value.expr for value in values)

        for index, buffer, bound in zip(rows, self._tile.map(row_values).buffers, bounds, strict=True):
            self._held[index] = lambda slot, buffer=buffer, bound=bound: Value(settled(buffer[slot]), bound)  # type: ignore[misc]

    def at(self, element: Element, roots: Sequence[int]) -> State:
        """Returns the values of some steps at an element of the tile."""
        return tuple(value.expr for value in self._evaluate(roots, _Place(element.slot, element)))

    def of_row(self, slot: Expr, roots: Sequence[int]) -> State:
        """Returns the values of some steps that have one per row."""
        return tuple(value.expr for value in self._evaluate(roots, _Place(slot)))

    def _evaluate(self, roots: Sequence[int], place: _Place) -> list[Value]:
        evaluator = Evaluator(self._tile.args)
        values: dict[int, Value] = {}
        for index in reached(roots, lambda index: self._operands_at(index, place)):
            step = self.program.steps[index]
            operands = [values[each] for each in self._operands_at(index, place)]
            if index in self._held:
                values[index] = self._held[index](place.slot)
                continue
            if self._reads_kept(index, place):
                values[index] = evaluator.take(step, self._tile.kept(place.element))  # type: ignore[arg-type]
                continue
            own = self._own_step(index, step, [operand.expr for operand in operands], place)
            values[index] = evaluator.evaluate(step, operands) if own is None else evaluator.take(step, own)
            if index == self._kept and place.element is not None:
                self._tile.keep(place.element, values[index].expr)
                self._is_keeping = True
        return [values[index] for index in roots]

    def _operands_at(self, index: int, place: _Place) -> tuple[int, ...]:
        """Returns the operands that must be evaluated at the same place."""
        step = self.program.steps[index]
        if index in self._held or step.op in REDUCTIONS or self._is_kept(step, place):
            return ()
        if self._reads_kept(index, place):
            return ()
        return step.operands[1:] if step.op == "gather" else step.operands

    def _reads_kept(self, index: int, place: _Place) -> bool:
        return index == self._kept and self._has_kept and place.element is not None

    def _is_kept(self, step: Step, place: _Place) -> bool:
        if step.op != "softmax" or place.element is None:
            return False
        return self._softmaxes[step.operands[0]].kept is not None

    def _own_step(self, index: int, step: Step, operands: list[Expr], place: _Place) -> Expr | None:
        """Returns the result of a step that only fused functions have, or None for an elementwise one."""
        tile = self._tile
        match step.op:
            case "input" if place.element is not None:
                return place.element[self._operation.input(step.value).name]
            case "input":
                return tile.read(self._operation.input(step.value), place.slot, place.column)
            case "row_input":
                return tile.read(self._operation.input(step.value), place.slot)
            case "number":
                return getattr(tile.args, number_name(step.value))
            case "count":
                return tile.args.cols
            case "gather":
                return self._gather(step, operands[0], place.slot)
            case "scatter":
                return T.Select(self._is_column(place, operands[1]), operands[0], T.cast(0, step.dtype))
            case "softmax" | "log_softmax" | "logsumexp" | "exp_sum" | "softmax_max":
                return self._from_softmax(step, operands, place)
            case "sigmoid":  # this exponential cannot overflow, and so is quicker than a general one
                decay = settled(
                    tile.exponential(settled(T.Select(operands[0] > 0, -operands[0], operands[0])))
                )
                return T.Select(operands[0] > 0, T.cast(1, step.dtype), decay) / (1 + decay)
        return self._reductions[index](place.slot) if step.op in REDUCTIONS else None

    def _from_softmax(self, step: Step, operands: list[Expr], place: _Place) -> Expr:
        softmax = self._softmaxes[step.operands[0]]
        slot = place.slot
        if step.op == "logsumexp":
            return softmax.totals.lse[slot]
        if step.op == "softmax_max":
            return softmax.totals.normaliser[slot] + self._nan_if_infinite(softmax, slot)
        if step.op == "exp_sum":
            return 1 / softmax.totals.normaliser[slot] + self._nan_if_infinite(softmax, slot)
        if softmax.kept is not None and place.element is not None and step.op == "softmax":
            return unfused(
                softmax.kept(place.element) * self._factors[step.operands[0]][slot], self._tile.args
            )

        # The shift goes first, because a large one would swallow the logarithm.
        distance = settled(operands[0] - softmax.state.shift[slot])
        if step.op == "log_softmax":
            return distance - settled(softmax.totals.log_sum[slot] + self._nan_if_infinite(softmax, slot))
        power = settled(self._tile.exponential(distance))
        return unfused(power * self._factors[step.operands[0]][slot], self._tile.args)

    def _nan_if_infinite(self, softmax: Normalised, slot: Expr) -> Expr:
        """Returns NaN for a row whose max is infinite, as subtracting that would, and otherwise 0."""
        return settled(softmax.state.max[slot]) - settled(softmax.state.max[slot])

    def _gather(self, step: Step, index: Expr, slot: Expr) -> Expr:
        """Evaluates the elements at one column. A bad index reads the nearest column, and gives NaN."""
        column = settled(clamp(T.cast(index, "int64"), 0, self._tile.args.cols - 1))
        (value,) = self._evaluate(step.operands[:1], _Place(slot, column=column))
        if not is_real(step):
            return value.expr
        return T.Select(column == index, value.expr, constant(math.nan, step.dtype))

    def _is_column(self, place: _Place, index: Expr) -> Expr:
        if place.element is None:
            return place.column == index
        # Each element compares in 32 bits.
        within = clamp(T.cast(index, "int64") - self._tile.start, -1, _MAX_TILE_COLUMN)
        return T.cast(place.element.column, "int32") == settled(T.cast(within, "int32"))
