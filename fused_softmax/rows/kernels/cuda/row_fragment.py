"""The row kernels' tile on a GPU: a `Fragment` over operands with run-time strides."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace

import tilelang.language as T

from fused_softmax.blocks.collectives import Votes, all_reduce, exclusive_scan, warp_vote
from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.masks import Bounds
from fused_softmax.blocks.reducers import Element, Extreme, FoldParts, Reducer, Value
from fused_softmax.blocks.register_tile import Combine
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.cuda.exchange import Exchange
from fused_softmax.rows.operations.descriptors import OUT, Holds, X
from fused_softmax.rows.specs import CudaRows, EndTest, Layout
from fused_softmax.runtime.language.storage import narrowed, widened
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, when
from fused_softmax.runtime.targets import VECTOR_BYTES

_MAX_WIDENED_REGISTERS = 32  # per held input; with more, a thread has no room to keep them as float32
# The selectors with which `__byte_perm` moves the low or the high half of a word to the top, over zeros.
_LOW_TO_TOP = 0x1044
_HIGH_TO_TOP = 0x3244


class RowFragment(RowTile, Fragment):
    """A fragment whose vectors may lie across the rows, and whose rows may have unaligned ends.

    With vectors across the rows, neighbouring threads hold neighbouring rows, so a row's lanes are `_stride`
    threads apart. With unaligned ends, vectors begin where one does in memory, and the columns before the
    first and after the last go one to a lane, in a register after all the others.
    """

    voters = WARP  # for a row that has whole warps to itself

    def __init__(self, spec: CudaRows, operands: Operands) -> None:
        tile = spec.tile
        thread = T.get_thread_binding()
        self._vectors = _layout_of(spec)
        with_ends = replace(self._vectors, cols=tile.cols + tile.lanes, run=1)  # one more register
        RowTile.__init__(self, spec, operands)
        Fragment.__init__(self, with_ends if spec.unaligned_ends else self._vectors, self.accumulator)
        self.spec = spec
        self.lanes = tile.lanes
        self.tile_cols = tile.cols
        self.value = lambda element: self[element.index]
        self._stride = tile.threads // tile.lanes if spec.across else 1
        self.place = thread // self._stride % tile.lanes
        self.lane = thread % self._stride * tile.lanes + self.place if spec.across else thread
        self._rows = Bounds(rows=operands.row_count if tile.rows > 1 else None)
        self._tests_columns = spec.bounds is EndTest.EVERY_TILE
        exchanges = self.task.rereads and self.slots == 1 and tile.lanes > WARP and not spec.across
        self._exchange = Exchange(spec) if exchanges and not spec.streams else None
        # The lanes that reduce a tile together. What is left of a row is merged once, at its end.
        if spec.streams:
            self._group = 1
        elif self._exchange is not None:
            self._group = WARP
        else:
            self._group = tile.lanes

    def position(self, register: Expr) -> tuple[Expr, Expr]:
        row, column = self._vectors.position(self.lane, register)
        if self.spec.unaligned_ends:
            return self.row(0), T.Select(register < self._vectors.registers, self._head + column, self._end)
        return row, column

    def across_lanes(self, values: Buffer, combine: Combine) -> None:
        all_reduce(States((values,)), lambda a, b: (combine(a[0], b[0]),), self._group, self._stride)

    def exp_diff(self, shift: Buffer, scale: Expr = 1.0) -> Buffer:
        sums = super().exp_diff(shift, scale)
        self.across_lanes(sums, operator.add)
        return sums

    def load(self, start: Expr, count: Expr, fill: float | None) -> None:
        """Loads the inputs. None is converted before the last load, so that all are in flight together."""
        self.start = start
        self._count = count
        self._fill = fill
        self._columns = Bounds(cols=count if self._tests_columns else None)  # for whole vectors
        if self.spec.unaligned_ends:
            # The head is the columns before the first whole vector, and the body those in whole vectors.
            vector = self.spec.vector
            first = self.operands.offset(X.name, self._row_index(0), start)
            self._head = settled(T.min(T.cast(-first & (vector - 1), "int32"), count))
            body = settled((count - self._head) & -vector)
            self._columns = Bounds(cols=body)
            self._end = settled(self.place + T.Select(self.place < self._head, 0, body))
        fills = {X.name: fill} if fill and self._tests_columns else {}  # zeros take fewer instructions
        self._raw = {name: self._load(name, fills.get(name, 0)) for name in self.task.inputs}

    def assign(self, value: Value) -> None:
        with T.unroll(self.layout.registers) as i:
            element = self._element(i)
            self[element.index] = value(element)

    def keep(self, element: Element, value: Expr) -> None:
        self[element.index] = value

    def kept(self, element: Element) -> Expr:
        return self[element.index]

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        states = self._fold_own(reducer, term)
        self._across(reducer, states, self._group)
        return states

    def store(self, value: Value, name: str = OUT.name) -> None:
        out = self.operands.buffer(name)
        holds_inputs = self.task.operation.holds is Holds.INPUTS
        again = holds_inputs and self._vectors.registers > _MAX_WIDENED_REGISTERS
        for first, width, offset, exists in self._each_vector(name):
            raw = T.alloc_local((width,), out.dtype)
            with T.unroll(width) as i:
                T.buffer_store(raw, narrowed(value(self._element(first + i, again)), out.dtype), [i])
            with when(exists), T.vectorized(width) as i:
                T.buffer_store(out, raw[i], [offset + i])

    def scan(self, reducer: Reducer, carries: States) -> None:
        """Scans the lanes' totals, and then each lane's own columns, which are adjacent."""
        running = self._fold_own(reducer, lambda element: (element["x"],))
        totals = exclusive_scan(running, reducer.combine, reducer.identity, self.lanes, self._stride)
        self.include(reducer, running, carries.__getitem__)
        self.include(reducer, carries, totals.__getitem__)
        super().scan(reducer, running)

    def vote(self, condition: Expr) -> Votes:
        return warp_vote(condition)

    def scan_groups(self, reducer: Reducer, states: States) -> State:
        totals = exclusive_scan(states, reducer.combine, reducer.identity, self.lanes)
        states[0] = tuple(T.shfl_sync(value, 0) for value in states[0])  # what precedes the warp's first lane
        return totals[0]

    def _each_case(self, count: Expr) -> Iterator[None]:
        if self.spec.bounds is not EndTest.LAST_TILE:
            yield
            return
        with T.If(count == self.tile_cols):
            with T.Then():
                self._tests_columns = False
                yield
            with T.Else():
                self._tests_columns = True
                yield

    def _parts_on_chip(self, partial: States) -> FoldParts | None:
        if self._exchange is not None:
            parts = self._exchange.parts
            inbox = self._exchange.all_gather(partial[0])
            lanes = min(1 << (parts - 1).bit_length(), WARP)  # shuffles need a power of two
            return self._fold_parts(parts, lambda part, _: inbox(part), lanes)
        if self._group == self.lanes:
            return None
        own = self.map(partial.__getitem__)  # merging changes `partial`
        return self._fold_parts(self.lanes, lambda _, slot: own[slot], self.lanes)

    def _across(self, reducer: Reducer, states: States, lanes: int) -> None:
        all_reduce(states, self._combine_of(reducer), lanes, self._stride)

    def _combine_of(self, reducer: Reducer) -> Callable[[State, State], State]:
        """The reducer's `combine`, or where it skips NaNs the GPU's own maximum or minimum."""
        if isinstance(reducer, Extreme) and not reducer.heeds_nan:
            return lambda a, b: ((T.max if reducer.sign > 0 else T.min)(a[0], b[0]),)
        return reducer.combine

    def _has_row(self, row: Expr) -> Expr:
        return self._rows.keeps(row, 0)

    def _row_index(self, slot: Expr) -> Expr:
        """A slot's row in the operands. A slot past the last row reads that one."""
        return self.first_row + (0 if self._rows.rows is None else T.min(self.row(slot), self._rows.rows - 1))

    def _load(self, name: str, fill: float) -> Buffer:
        buffer = self.operands.buffer(name)
        registers = self.layout.registers
        raw = T.alloc_local((registers + registers % 2,), buffer.dtype)  # whole pairs
        with T.unroll(raw.shape[0]) as i:
            T.buffer_store(raw, T.cast(fill, raw.dtype), [i])
        for first, width, offset, exists in self._each_vector(name):
            with when(exists), T.vectorized(width) as i:
                T.buffer_store(raw, buffer[offset + i], [first + i])
        return raw

    def _fold_own(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        states = States.filled(reducer.identity, self.slots)
        with T.unroll(self.layout.registers) as i:
            element = self._element(i)
            counts = self._fill == 0 or element.in_bounds  # only sums ask for zeros, which do them no harm
            terms = choose(counts, tuple(map(T.bind, term(element))), reducer.identity)
            states[element.slot] = self._combine_of(reducer)(states[element.slot], terms)
        return states

    # Below, `i` counts a thread's elements in the order in which its vectors hold them.

    def _register(self, i: Expr) -> Expr:
        return self.layout.register(i % self.slots, i // self.slots) if self.spec.across else i

    def _in_bounds(self, i: Expr) -> Expr:
        """Whether the row has that column. The elements of a vector along it share one test."""
        spec = self.spec
        first = self._register(i) if spec.across else i // spec.vector * spec.vector
        in_vectors = self._columns.keeps(*self._vectors.position(self.lane, first))
        if spec.unaligned_ends:
            return T.Select(i < self._vectors.registers, in_vectors, self._end < self._count)
        return in_vectors

    def _element(self, i: Expr, again: bool = False) -> Element:
        def read(name: str) -> Expr:
            raw = self._raw[name]
            if raw.dtype == "bfloat16" and name in self.spec.aligned:
                return T.cast(_unpacked(raw, i, again), self.dtype)
            is_integer = raw.dtype in ("uint8", "int64")  # a mask, or an index
            return raw[i] if is_integer else widened(raw[i], self.dtype)

        register = self._register(i)
        slot = self.layout.slot(register) if self.slots > 1 else 0
        return Element(slot, *self.position(register), register, read, self._in_bounds(i))

    def _each_vector(self, name: str) -> Iterator[tuple[Expr, int, Expr, Expr]]:
        """A loop over an operand's vectors: each one's first `i`, its width, its offset, and if it exists."""
        spec = self.spec
        operands = self.operands
        _, _, down, right = operands.strides(name)
        width = 1
        if name in spec.aligned:
            width = math.gcd(spec.vector, VECTOR_BYTES // operands.buffer(name).dtype.bytes)
            if not spec.unaligned_ends:
                down = _multiple_of(width, down)
                right = _multiple_of(width, right)
            if spec.across:
                down = 1
            else:
                right = 1
        last = self._vectors.registers
        own_row, own_column = self.position(0)
        row_start = operands.offset(name, self.first_row, self.start) + own_row * down
        corner = _multiple_of(width, row_start + own_column * right)
        # Under a test of its own, each vector would have its address worked out anew.
        with when(self._has_row(own_row)):
            with T.unroll(last // width) as vector:
                first = vector * width
                rows, columns = self._vectors.position(0, self._register(first))  # from the corner
                exists = all_of(self.slots == 1 or self._has_row(own_row + rows), self._in_bounds(first))
                yield first, width, corner + rows * down + columns * right, exists
            if spec.unaligned_ends:
                yield last, 1, row_start + self._end * right, self._in_bounds(last)


def _layout_of(spec: CudaRows) -> FragmentLayout:
    tile = spec.tile
    if spec.across:
        return FragmentLayout(tile.rows, tile.cols, tile.threads, spec.vector, 1, tile.cols // tile.lanes)
    if spec.layout is Layout.COALESCED:
        return FragmentLayout(tile.rows, tile.cols, tile.threads, 1, 1, spec.vector)
    if spec.layout is Layout.CONTIGUOUS:
        return FragmentLayout.contiguous(tile.rows, tile.cols, tile.threads)
    return FragmentLayout.split_rows(tile.rows, tile.cols, tile.threads)


def _unpacked(raw: Buffer, i: Expr, again: bool) -> Expr:
    """An element of a bfloat16 array of even length, as float32, in one instruction.

    `again` takes another instruction to the same value. Otherwise the compiler would hold on to the first
    pass's float32 values, in twice the registers.
    """
    pair = T.view(raw, (raw.shape[0] // 2,), "uint32")[i // 2]
    is_high = i % 2 == 1
    permuted = T.call_pure_extern(
        "uint32", "__byte_perm", pair, 0, T.Select(is_high, _HIGH_TO_TOP, _LOW_TO_TOP)
    )
    masked = T.Select(is_high, pair & T.uint32(0xFFFF0000), pair << 16)
    return T.call_pure_extern("float32", "__uint_as_float", permuted if again else masked)


def _multiple_of(width: int, offset: Expr) -> Expr:
    """Shows TileLang that an offset is aligned to `width`, which is a power of two."""
    return settled(offset >> (width.bit_length() - 1)) * width
