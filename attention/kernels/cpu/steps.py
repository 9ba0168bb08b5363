"""The CPU kernels' loops: over tiles of keys, and over a task's tiles of queries."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import settled_span
from attention.kernels.common.sequences import RowSet
from attention.kernels.cpu.specs import CpuSpec
from attention.kernels.cpu.tile_kinds import TileKinds
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.panels import PACKED_STEP, TensorRows, rows_of
from fused_softmax.blocks.scalars import maximum, minimum, quotient, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled

State = TypeVar("State", bound=OnlineSoftmax)

_MAX_STATE = 4  # floats per query: the max, the sum, the shift, and the JVP's further sum


@dataclass(frozen=True)
class KeySteps:
    """The tiles that cover `keys`. Unlike a GPU's, they are counted from `anchor`, the first key in use.

    So no unused key is read, and a query meets the same tiles whichever others share its task.
    """

    keys: Span
    anchor: Expr
    size: Expr
    task: QueryTile | None = None  # if given, a step leaves out the keys that its survey has found empty

    def each(self) -> Any:
        return T.serial(self._count)

    def __getitem__(self, step: Expr) -> Span:
        """The keys to pack in one step. There may be none."""
        keys = self.whole(step)
        return self._trimmed(keys, self.task) if self.task else keys

    def whole(self, step: Expr) -> Span:
        """The keys of one step, whatever the survey has found."""
        start = self.anchor + (self._first + step) * self.size
        return self._within(Span(start, start + self.size), self.keys)

    def after(self, step: Expr) -> Span:
        """The keys of the next iteration, for prefetching. The last iteration gets none."""
        keys = self[settled(minimum(step + 1, self._count - 1))]
        return Span(keys.start, T.Select(step + 1 < self._count, keys.stop, keys.start))

    def of_tile(self, packed: Span, tile: QueryTile) -> Span:
        """The part of a step's keys that a tile of queries must visit. It may be empty."""
        return self._trimmed(self._within(packed, tile.keys), tile)

    def _trimmed(self, keys: Span, tile: QueryTile) -> Span:
        kinds = TileKinds.of(tile.scoring, tile.head(0), tile.positions)
        return self._within(keys, kinds.trimmed(keys)) if kinds else keys

    def _within(self, tile: Span, keys: Span) -> Span:
        """The part of a tile that has `keys`, from where a panel can begin."""
        start = self.anchor + (keys.start - self.anchor & -PACKED_STEP)
        return Span(settled(maximum(tile.start, start)), settled(minimum(tile.stop, keys.stop)))

    @property
    def _first(self) -> Expr:
        return quotient(maximum(self.keys.start - self.anchor, 0), self.size)

    @property
    def _count(self) -> Expr:
        tiles = tiles_in(maximum(self.keys.stop - self.anchor, 0), self.size) - self._first
        return T.Select(self.keys.start < self.keys.stop, tiles, 0)


class SavedStates(Generic[State]):
    """The online softmax of each of a task's tiles, between its turns."""

    def __init__(self, spec: CpuSpec, scale: Expr, kind: type[State]) -> None:
        self._scale = scale
        self._kind = kind
        self._saved = T.alloc_local((spec.max_tiles, _MAX_STATE, spec.queries), "float32")

    def save(self, number: Expr, state: State, tile: Columns) -> None:
        with tile.each_slot() as slot:
            for place, values in enumerate((*state.partial.buffers, state.shift)):
                T.buffer_store(self._saved, values[slot], [number, place, slot])

    def load(self, number: Expr, tile: Columns) -> State:
        state = self._kind(tile, self._scale)
        with tile.each_slot() as slot:
            for place, values in enumerate((*state.partial.buffers, state.shift)):
                T.buffer_store(values, self._saved[number, place, slot], [slot])
        return state


def tile_of(task: QueryTile, number: Expr, size: int) -> QueryTile:
    """One tile of `size` rows in a task, whose rows are one head's queries or one query's heads."""
    count = settled(minimum(task.count - number * size, size))
    if task.scoring.variant.is_sparse:
        return replace(task, count=count, head=lambda i: task.head(number * size + i))
    start = settled(task.positions.start + number * size)
    positions = Span(start, settled(start + count))
    keys = settled_span(task.scoring.keys_seen_by(positions))
    return replace(task, count=count, position=lambda i: start + i, positions=positions, keys=keys)


def gather(tensor: Buffer, rows: RowSet, capacity: int, float8: str = "") -> TensorRows:
    return replace(rows_of(tensor, rows.index, rows.count, capacity), float8=float8)


def share_of(rows: TensorRows, number: Expr, shares: Expr) -> TensorRows:
    first, stop = (settled(quotient(rows.count * each, shares)) for each in (number, number + 1))
    return rows.part(first, stop - first)
