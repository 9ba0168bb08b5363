"""What the CPU's two walks share: operands are copied to dense arrays, whose loops g++ vectorises."""

from collections.abc import Callable

import tilelang.language as T

from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.states import States
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.common.walk import Operation, Walk
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.tracing import Buffer, Expr, each_lane, settled

VECTOR = CpuRows.vector


def fold_halves(states: States, reducer: Reducer, left: int) -> None:
    """Folds the upper half onto the lower, until only the first `left` count."""
    for half in [states.slots >> level for level in range(1, (states.slots // left).bit_length())]:
        with each_lane(half) as lane:
            states[lane] = reducer.combine(states[lane], states[lane + half])


class StagedWalk(Walk):
    def __init__(self, spec: CpuRows, operands: Operands, operation: Operation) -> None:
        super().__init__(spec, operands, operation)
        self.tile_cols = operands.args.tile_cols

    def staging_for(self, names: list[str], size: int, widens: tuple[str, ...] = ()) -> dict[str, Buffer]:
        """Any dtype but float64 and those in `widens` is staged as float32, and widened later if need be."""
        wide = {
            name
            for name in names
            if self.dtype == "float64" and self.task.dtypes[name] in ("float64", *widens)
        }
        return {name: T.alloc_local((size,), "float64" if name in wide else "float32") for name in names}

    def offsets(self, row: Expr, column: Expr) -> dict[str, Expr]:
        """Of that element, in each operand that is staged."""
        names = [*self.task.inputs, *["out"] * self.task.writes_elements]
        return {name: settled(self.operands.offset(name, row, column)) for name in names}

    def address(self, name: str, offset: Expr) -> Expr:
        return T.address_of(self.operands.buffer(name)[offset])

    def reader(self, staged: dict[str, Buffer], index: Expr, beyond_diagonal: Expr) -> Callable[[str], Expr]:
        return lambda name: beyond_diagonal if name == "causal" else T.cast(staged[name][index], self.dtype)
