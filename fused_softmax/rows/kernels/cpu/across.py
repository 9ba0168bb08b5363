"""A tile of many rows, one in each SIMD lane, so that no reduction crosses lanes."""

from collections.abc import Callable
from dataclasses import replace

import tilelang.language as T

from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.blocks.reducers import Element, Reducer, Sum, Value
from fused_softmax.blocks.scalars import quotient, tiles_in
from fused_softmax.blocks.states import State, States
from fused_softmax.rows.kernels.common.operands import Operands
from fused_softmax.rows.kernels.cpu.staging import VECTOR, ManyRows, fold_halves
from fused_softmax.rows.operations.descriptors import OUT
from fused_softmax.rows.specs import CpuRows
from fused_softmax.runtime.language.tracing import Buffer, Expr, each_lane, settled, when


class Across(ManyRows):
    def __init__(self, spec: CpuRows, operands: Operands) -> None:
        super().__init__(spec, operands)
        self._in_place = spec.in_place
        self._chains = spec.run // VECTOR
        self._staged = {} if spec.in_place else self.staging_for(self.task.inputs, spec.capacity)
        self._staged_results = self.staging_for(self.task.outputs, spec.capacity)
        if self.keeps:  # a softmax makes its result in the exponentials' place
            is_in_place = self.task.outputs == [OUT.name]
            self.buffer = (
                self._staged_results[OUT.name]
                if is_in_place
                else T.alloc_local((spec.capacity,), self.accumulator)
            )

    def load(self, start: Expr, count: Expr, fill: float | None) -> None:
        self.start = start
        self._count = count
        self._passes = 0  # the folds over this tile so far
        self._corners = self.offsets()
        for name, staged in self._staged.items():
            call("stage_tile", start_of(staged), self._corner(name), *self._extent(name))

    def fold(self, reducer: Reducer, term: Callable[[Element], State]) -> States:
        # Several running results for each row hide latency. More keep a float32 sum as accurate as PyTorch's.
        is_float32 = self.accumulator == "float32" and "float32" in self.task.dtypes.values()
        count = 8 if isinstance(reducer, Sum) and is_float32 else self._chains
        states = States.like(reducer.identity, self.slots)
        chains = States.like(reducer.identity, count * VECTOR)
        self._passes += 1

        def take_in(strip: Expr, column: Expr, chain: Expr, is_whole: bool) -> None:
            if self._passes == 1 and not self._in_place:  # there, the hardware does it better
                self._prefetch(strip, column)
            vectors = self._vectors_at(strip, column, is_whole) if self._in_place else None
            with each_lane(VECTOR) as lane:
                element = self._element(strip, column, lane)
                if vectors is not None:
                    element = replace(element, read=self.reader(vectors, lane))
                terms = tuple(map(T.bind, term(element)))
                chains[chain * VECTOR + lane] = reducer.combine(chains[chain * VECTOR + lane], terms)

        def fold_strip(strip: Expr, is_whole: bool) -> None:
            with each_lane(chains.slots) as lane:
                chains[lane] = reducer.identity
            rounds = settled(quotient(self._count, count))
            with T.serial(rounds) as step, T.unroll(count) as chain:
                take_in(strip, step * count + chain, chain, is_whole)
            if count > 1:
                with T.unroll(count - 1) as chain, when(rounds * count + chain < self._count):
                    take_in(strip, rounds * count + chain, chain, is_whole)
            fold_halves(chains, reducer, VECTOR)
            with each_lane(VECTOR) as lane:
                states[strip * VECTOR + lane] = chains[lane]

        first: Expr = 0
        if self._in_place:  # a test for the last row in each step would keep the chains out of registers
            first = settled(quotient(self.rows, VECTOR))
            with T.serial(first) as strip:
                fold_strip(strip, is_whole=True)
        with T.serial(first, tiles_in(self.rows, VECTOR)) as strip:
            fold_strip(strip, is_whole=False)
        return states

    def store(self, value: Value, name: str = OUT.name) -> None:
        staged = self._staged_results[name]
        with self.each_strip() as strip, T.serial(self._count) as column, each_lane(VECTOR) as lane:
            element = self._element(strip, column, lane)
            T.buffer_store(staged, T.cast(value(element), staged.dtype), [element.index])
        call("unstage_tile", self._corner(name), start_of(staged), *self._extent(name))

    def _element(self, strip: Expr, column: Expr, lane: Expr) -> Element:
        slot = strip * VECTOR + lane
        index = (strip * self._count + column) * VECTOR + lane
        return Element(slot, slot, column, index, self.reader(self._staged, index))

    def _vectors_at(self, strip: Expr, column: Expr, is_whole: bool) -> dict[str, Buffer]:
        vectors = self.staging_for(self.task.inputs, VECTOR, widens=True)
        for name, vector in vectors.items():
            first = self._corners[name] + strip * VECTOR + column * self.operands.strides(name).column
            source = self.address(name, first)
            if is_whole:
                call(f"stage_whole<{VECTOR}>", start_of(vector), source)
            else:
                call("stage_some", start_of(vector), source, 1, self.rows - strip * VECTOR)
        return vectors

    def _corner(self, name: str) -> Expr:
        return self.address(name, self._corners[name])

    def _prefetch(self, strip: Expr, column: Expr) -> None:
        """Fetches the next tile while this one is computed."""
        for name in self.task.inputs:
            down, right, rows, cols = self._extent(name)
            ahead = cols * right if self.streams else rows * down
            call(f"prefetch<{VECTOR}, 2>", self._corner(name), ahead + strip * VECTOR * down + column * right)

    def _extent(self, name: str) -> tuple[Expr, ...]:
        """Returns an operand's strides down and to the right, and then the tile's rows and columns."""
        strides = self.operands.strides(name)
        return strides.row, strides.column, self.rows, self._count
