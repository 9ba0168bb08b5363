"""Any row operation on a GPU. A piece is a tile in registers."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce, exclusive_scan
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.rows.kernels.common.operands import Operands, block_count, parameters
from fused_softmax.rows.kernels.common.operations import operation_for
from fused_softmax.rows.kernels.common.walk import Element, Walk
from fused_softmax.rows.kernels.cuda.arithmetic import UNPACK_SOURCE, combine_of, unpacked
from fused_softmax.rows.kernels.cuda.exchange import EXCHANGE_SOURCE, Exchange
from fused_softmax.rows.kernels.cuda.seating import Seating, Stretch
from fused_softmax.rows.specs import CudaRows
from fused_softmax.runtime.storage import narrowed, widened
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program, settled, when


def row_kernel(spec: CudaRows) -> PrimFunc:
    options = {
        "tl.disable_safe_memory_legalize": True,  # the walk checks its own bounds
        "tl.disable_shared_memory_reuse": spec.cluster > 1,  # a peer may write before its turn here
        "tl.disable_buffer_init_check": spec.cluster > 1,  # it does not see what peers write
    }

    @program(parameters(spec), options)
    def row_kernel(args: Any) -> None:
        blocks = T.cast(block_count(spec, args), "int32")
        with T.Kernel(blocks, threads=spec.tile.threads, cluster_dims=spec.cluster) as block:
            if spec.resident > 1:
                T.annotate_min_blocks_per_sm(spec.resident)
            _Registers(spec, args, block).run()

    return row_kernel


class _Registers(Walk):
    def __init__(self, spec: CudaRows, args: Any, block: Expr) -> None:
        super().__init__(spec, Operands(spec, args, block), operation_for(spec, args))
        self.spec, self.seating = spec, Seating(spec, T.get_thread_binding())
        self.slots, self.lanes, self.place = self.seating.slots, spec.tile.lanes, self.seating.place
        self.tile_cols, self._masked = spec.tile.cols, spec.bounds == "masked"
        self._rows = self.operands.row_count if spec.tile.rows > 1 else 1
        self._registers = self.seating.registers + spec.peels
        self._kept = T.alloc_local((self._registers,), self.dtype) if self.keeps else None
        # Each warp then reduces its share of the row alone, and they meet once.
        holds_row = self.task.rereads and not (spec.streams or spec.across) and spec.phase == "whole"
        self._exchange = Exchange(spec) if holds_row and self.slots == 1 and self.lanes > WARP else None
        T.import_source(UNPACK_SOURCE + EXCHANGE_SOURCE * (spec.cluster > 1))  # a kernel can import only once

    def each_slot(self) -> Any:
        return T.unroll(self.slots)

    def row(self, slot: Expr) -> tuple[Expr, Expr]:
        row = self.seating.row(slot)
        return self.operands.first_row + T.min(row, self._rows - 1), self._has_row(row)

    def visit_piece(self, start: Expr, count: Expr, visit: Callable[[], None]) -> None:
        if self.spec.bounds != "branched":
            return super().visit_piece(start, count, visit)
        with T.If(count == self.tile_cols):
            for branch, self._masked in ((T.Then, False), (T.Else, True)):
                with branch():
                    super().visit_piece(start, count, visit)

    def load(self, start: Expr, count: Expr) -> None:
        """Nothing is converted before the last load, so that all are in flight together."""
        first = self.operands.offset("x", self.row(0)[0], start) if self.spec.peels else 0
        self.start, self._stretch = start, Stretch(self.spec, self.seating, first, count, self._masked)
        self._beyond = self.operands.beyond_diagonal(self.operands.first_row, start)
        self._raw = {name: self._load(name) for name in self.task.inputs}

    def fold(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        states = self._fold_own(reducer, term)
        if not self.streams:
            self.join_lanes(reducer, states)
        return states

    def join_lanes(self, reducer: Reducer, shares: States) -> None:
        all_reduce(shares, combine_of(reducer), WARP if self._exchange else self.lanes, self.seating.stride)

    def conclude(self, states: States | None) -> States:
        operation = self.operation
        if not (self._exchange and operation.reducer and states):
            return super().conclude(states)
        totals = super().conclude(self._exchange.all_reduce(operation.reducer, states[0]))
        if self.keeps:
            totals[0] = operation.rescaled(totals[0], states[0])
        return totals

    def write(self, result: Callable[[Element], Expr]) -> None:
        buffer = self.operands.buffer("out")
        again = "grad" in self.task.inputs and self.seating.registers > 32  # too many to keep as float32

        def store(first: Expr, width: int, offset: Expr, exists: Expr) -> None:
            raw = T.alloc_local((width,), buffer.dtype)
            with T.unroll(width) as i:
                T.buffer_store(raw, narrowed(result(self._element(first + i, again)), buffer.dtype), [i])
            with when(exists), T.vectorized(width) as i:
                T.buffer_store(buffer, raw[i], [offset + i])

        self._each_vector("out", store)

    def scan(self, reducer: Reducer, carries: States) -> None:
        """A lane's columns are adjacent, and its registers hold them in order."""
        running = self._fold_own(reducer, lambda element: (element["x"],))
        totals = exclusive_scan(running, reducer.combine, reducer.identity, self.lanes, self.seating.stride)
        with self.each_slot() as slot:
            running[slot] = reducer.combine(carries[slot], running[slot])
            carries[slot] = reducer.combine(carries[slot], totals[slot])

        def advance(element: Element) -> Expr:
            running[element.slot] = reducer.combine(running[element.slot], (element["x"],))
            return running[element.slot][0]

        self.write(advance)

    def _load(self, name: str) -> Buffer:
        buffer = self.operands.buffer(name)
        raw = T.alloc_local((self._registers + self._registers % 2,), buffer.dtype)  # whole pairs
        with T.unroll(raw.shape[0]) as i:
            T.buffer_store(raw, T.cast(0 if name == "mask" else self.operation.padding or 0, raw.dtype), [i])

        def load(first: Expr, width: int, offset: Expr, exists: Expr) -> None:
            with when(exists), T.vectorized(width) as i:
                T.buffer_store(raw, buffer[offset + i], [first + i])

        self._each_vector(name, load)
        return raw

    def _fold_own(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        states = States.filled(reducer.identity, self.slots)
        with T.unroll(self._registers) as register:
            element = self._element(register)
            terms = tuple(map(T.bind, term(element)))
            if self.operation.padding is None:
                terms = choose(self._stretch.has(register), terms, reducer.identity)
            states[element.slot] = combine_of(reducer)(states[element.slot], terms)
        return states

    def _has_row(self, row: Expr) -> Expr:
        return self.spec.tile.rows == 1 or row < self._rows

    def _element(self, register: Expr, again: bool = False) -> Element:
        row, column = self._stretch.position(register)

        def read(name: str) -> Expr:
            if name == "causal":
                return self._beyond(row, column)
            raw = self._raw[name]
            if raw.dtype == "bfloat16" and name in self.spec.aligned:
                return T.cast(unpacked(raw, register, again), self.dtype)
            return raw[register] if name == "mask" else widened(raw[register], self.dtype)

        place = (self._kept, register) if self.keeps else None
        slot = self.seating.slot(register) if self.slots > 1 else 0
        return Element(slot, column, self.start, read, place)

    def _each_vector(self, name: str, move: Callable[[Expr, int, Expr, Expr], None]) -> None:
        """`move` gets a vector's first register, its width, its offset in the operand, and if it exists."""
        spec, operands, stretch, width = self.spec, self.operands, self._stretch, 1
        steps = [operands.stride(name, "row"), operands.stride(name, "column")]
        if name in spec.aligned:
            width = math.gcd(spec.vector, VECTOR_BYTES // operands.buffer(name).dtype.bytes)
            if not spec.peels:
                steps = [_multiple_of(width, step) for step in steps]
            steps[0 if spec.across else 1] = 1
        own_row, own_column = stretch.position(0)
        row_start = operands.offset(name, operands.first_row, self.start) + own_row * steps[0]
        corner = _multiple_of(width, row_start + own_column * steps[1])
        # Under a test of its own, each vector would have its address worked out anew.
        with when(self._has_row(own_row)):
            with T.unroll(self.seating.registers // width) as vector:
                first = vector * width
                rows, columns = self.seating.from_first(first)
                exists = all_of(self.slots == 1 or self._has_row(own_row + rows), stretch.has(first))
                move(first, width, corner + rows * steps[0] + columns * steps[1], exists)
            if spec.peels:
                last = self.seating.registers
                move(last, 1, row_start + stretch.position(last)[1] * steps[1], stretch.has(last))


def _multiple_of(width: int, offset: Expr) -> Expr:
    """Shows TileLang that an offset is aligned to `width`, which is a power of two."""
    return settled(offset >> width.bit_length() - 1) * width
