"""Any row operation on a GPU. A piece is a tile in registers."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from fused_softmax.blocks.collectives import all_reduce, exclusive_scan
from fused_softmax.blocks.reducers import Reducer
from fused_softmax.blocks.scalars import all_of, quotient
from fused_softmax.blocks.states import State, States, choose
from fused_softmax.cuda.cluster import Cluster
from fused_softmax.cuda.seating import Seating, Stretch
from fused_softmax.engine.operands import Operands, block_count, parameters
from fused_softmax.engine.operations import operation_for
from fused_softmax.engine.walk import Element, Walk
from fused_softmax.runtime.storage import narrowed, widened
from fused_softmax.runtime.targets import VECTOR_BYTES
from fused_softmax.runtime.tracing import Buffer, Expr, PrimFunc, program, settled, when
from fused_softmax.specs import CudaRows


def row_kernel(spec: CudaRows) -> PrimFunc:
    options = {
        "tl.disable_safe_memory_legalize": True,  # the walk checks its own bounds
        "tl.disable_shared_memory_reuse": spec.cluster > 1,  # a peer may write before its turn here
    }

    @program(parameters(spec), options)
    def row_kernel(args: Any) -> None:
        blocks = T.cast(block_count(spec, args), "int32")
        with T.Kernel(blocks, threads=spec.tile.threads, cluster_dims=spec.cluster) as block:
            _Registers(spec, args, block).run()

    return row_kernel


class _Registers(Walk):
    def __init__(self, spec: CudaRows, args: Any, block: Expr) -> None:
        super().__init__(spec, Operands(spec, args, block), operation_for(spec, args))
        self.spec, self.seating = spec, Seating(spec, T.get_thread_binding())
        self.slots, self.lanes, self.place = self.seating.slots, spec.tile.lanes, self.seating.place
        self.tile_cols, self._masked = spec.tile.cols, spec.bounds == "masked"
        self._rows = self.operands.row_count
        self._registers = self.seating.registers + spec.peels
        self._kept = T.alloc_local((self._registers,), self.dtype) if self.keeps else None
        self._cluster = Cluster(spec.cluster) if spec.cluster > 1 else None

    def each_slot(self) -> Any:
        return T.unroll(self.slots)

    def row(self, slot: Expr) -> tuple[Expr, Expr]:
        row = self.seating.row(slot)
        return self.operands.first_row + T.min(row, self._rows - 1), row < self._rows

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
        all_reduce(shares, reducer.combine, self.lanes, self.seating.stride)
        if self._cluster:
            self._cluster.all_reduce(shares, reducer.combine)

    def write(self, result: Callable[[Element], Expr]) -> None:
        buffer = self.operands.buffer("out")

        def store(first: Expr, width: int, offset: Expr, exists: Expr) -> None:
            raw = T.alloc_local((width,), buffer.dtype)
            with T.unroll(width) as i:
                T.buffer_store(raw, narrowed(result(self._element(first + i)), buffer.dtype), [i])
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
        raw = T.alloc_local((self._registers,), buffer.dtype)

        def load(first: Expr, width: int, offset: Expr, exists: Expr) -> None:
            with T.unroll(width) as i:
                T.buffer_store(raw, T.cast(0, raw.dtype), [first + i])
            with when(exists), T.vectorized(width) as i:
                T.buffer_store(raw, buffer[offset + i], [first + i])

        self._each_vector(name, load)
        return raw

    def _fold_own(self, reducer: Reducer, term: Callable[[Any], State]) -> States:
        states = States.filled(reducer.identity, self.slots)
        with T.unroll(self._registers) as register:
            element = self._element(register)
            terms = tuple(map(T.bind, term(element)))
            terms = choose(self._stretch.has(register), terms, reducer.identity)
            states[element.slot] = reducer.combine(states[element.slot], terms)
        return states

    def _element(self, register: Expr) -> Element:
        row, column = self._stretch.position(register)

        def read(name: str) -> Expr:
            if name == "causal":
                return self._beyond(row, column)
            raw = self._raw[name][register]
            return raw if name == "mask" else widened(raw, self.dtype)

        place = (self._kept, register) if self.keeps else None
        slot = self.seating.slot(register) if self.slots > 1 else 0
        return Element(slot, column, self.start, read, place)

    def _each_vector(self, name: str, move: Callable[[Expr, int, Expr, Expr], None]) -> None:
        """`move` gets a vector's first register, its width, its offset in the operand, and if it exists."""
        spec, operands, stretch, width = self.spec, self.operands, self._stretch, 1
        steps = [operands.stride(name, "row"), operands.stride(name, "column")]
        if name in spec.aligned:
            width = math.gcd(spec.vector, VECTOR_BYTES // operands.buffer(name).dtype.bytes)
            if not spec.peels:  # shows TileLang the alignment
                steps = [settled(quotient(step, width)) * width for step in steps]
            steps[0 if spec.across else 1] = 1
        own_row, own_column = stretch.position(0)
        row_start = operands.offset(name, operands.first_row, self.start) + own_row * steps[0]
        corner = settled(quotient(row_start + own_column * steps[1], width)) * width
        with T.unroll(self.seating.registers // width) as vector:
            first = vector * width
            rows, columns = self.seating.from_first(first)
            exists = all_of(own_row + rows < self._rows, stretch.has(first))
            move(first, width, corner + rows * steps[0] + columns * steps[1], exists)
        if spec.peels:
            last = self.seating.registers
            offset = row_start + stretch.position(last)[1] * steps[1]
            move(last, 1, offset, all_of(own_row < self._rows, stretch.has(last)))
