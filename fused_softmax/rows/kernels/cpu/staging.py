"""What the CPU's row tiles share: operands are copied to dense arrays, whose loops g++ vectorises."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import CpuTile, call, start_of
from fused_softmax.blocks.reducers import Element, Extreme, Reducer, Sum, Value
from fused_softmax.blocks.scalars import tiles_in
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.operations.descriptors import Holds
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.tracing import Buffer, Expr, each_lane, settled

VECTOR = CpuRows.vector


def fold_halves(states: States, reducer: Reducer, left: int) -> None:
    """Folds the upper half onto the lower, until only the first `left` count."""
    for level in range(1, (states.slots // left).bit_length()):
        half = states.slots >> level
        with each_lane(half) as lane:
            states[lane] = reducer.combine(states[lane], states[lane + half])


class StagedTile(RowTile, CpuTile):
    """A tile whose elements are a formula. Only a reduction or a store evaluates it, in one pass.

    Only exponentials are costly enough to keep in `buffer`, and only if the result is made from them.
    """

    def __init__(self, spec: CpuRows, operands: Operands) -> None:
        super().__init__(spec, operands)
        self.tile_cols = operands.args.tile_cols
        self.keeps = self.task.operation.holds is Holds.EXPONENTIALS and not spec.streams

    def assign(self, value: Value) -> None:
        self.value = value

    def scale_rows(self, factors: Buffer) -> None:
        self.apply(lambda value, slot, _: value * factors[slot])

    def row_max(self) -> Buffer:
        return Extreme(self.accumulator, heeds_nan=False).summarise(self, self.value).buffers[0]

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        assert scale == 1.0, "a row kernel scales its scores itself"
        self.apply(lambda value, slot, _: self.exponential(value - shift[slot]))
        exponential = self.value

        def keeping(element: Element) -> Expr:
            value = T.bind(exponential(element))
            self.keep(element, value)
            return value

        if self.keeps:
            self.assign(self.kept)
        return Sum(self.accumulator).summarise(self, keeping if self.keeps else exponential).buffers[0]

    def keep(self, element: Element, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [element.index])

    def kept(self, element: Element) -> Expr:
        return self.buffer[element.index]

    def exponential(self, distance: Expr) -> Expr:
        denormals = self.task.operation.heeds_denormals
        if self.accumulator == "float32":
            return T.call_pure_extern("float32", f"softmax_exp_of<{int(denormals)}>", distance)
        if denormals:
            return T.call_pure_extern("float64", "(std::exp)", distance)  # `exp` is also a macro
        return super().exponential(distance)

    def staging_for(self, names: list[str], size: int, widens: bool = False) -> dict[str, Buffer]:
        """Returns dense arrays for operands, by name.

        They are float32, or int64 for an operand of that dtype. But for float64 arithmetic, a float64
        operand stays so, and if `widens` is set, a float32 one is widened as it is copied.
        """
        wide = ("float64", "float32") if widens else ("float64",)
        arrays = {}
        for name in names:
            is_wide = self.accumulator == "float64" and self.task.dtypes[name] in wide
            real = "float64" if is_wide else "float32"
            arrays[name] = T.alloc_local((size,), "int64" if self.task.dtypes[name] == "int64" else real)
        return arrays

    def offsets(self) -> dict[str, Expr]:
        """Returns where the tile begins, in each operand that is staged."""
        names = [*self.task.inputs, *self.task.outputs]
        return {name: settled(self.operands.offset(name, self.first_row, self.start)) for name in names}

    def address(self, name: str, offset: Expr) -> Expr:
        return T.address_of(self.operands.buffer(name)[offset])

    def reader(self, staged: dict[str, Buffer], index: Expr) -> Callable[[str], Expr]:
        def read(name: str) -> Expr:
            value = staged[name][index]
            return value if value.dtype == "int64" else T.cast(value, self.accumulator)

        return read


class ManyRows(StagedTile):
    """A tile of all of a task's rows. Their row values are computed in vectors, with a row in each lane."""

    slots = CpuRows.max_rows

    @property
    def rows(self) -> Expr:
        return self.operands.row_count

    def each_slot(self) -> Any:
        return each_lane(self.rows)

    def each_strip(self) -> Any:
        """A loop over vectors of rows. The last one's spare lanes compute values that nothing reads."""
        return T.serial(tiles_in(self.rows, VECTOR))

    def row_values(self, fill: Expr = None) -> Buffer:
        return self._with_spare_lanes(States((super().row_values(fill),))).buffers[0]

    def map(self, function: Callable[[Expr], State], into: States | None = None) -> States:
        states = super().map(function, into)
        return into or self._with_spare_lanes(states)

    def _with_spare_lanes(self, states: States) -> States:
        """Zeroes the rest of the last vector. Left as it was, it could hold denormals, which are slow."""
        for buffer in states.buffers:  # as a loop, this makes the kernel ten times as slow to compile
            call("zero_spare_lanes", start_of(buffer), self.rows)
        return states
