"""A tile in the registers of GPU threads, and its loads and stores. register_tile.py has its arithmetic."""

import math

import tilelang.language as T

from fused_softmax.blocks.collectives import require_block_together
from fused_softmax.blocks.column_sums import ColumnSums
from fused_softmax.blocks.lanes import Lanes
from fused_softmax.blocks.masks import Mask, keeps_in_tile
from fused_softmax.blocks.picks import Pick, best_of_rows
from fused_softmax.blocks.register_tile import RegisterTile
from fused_softmax.blocks.row_values import exact_dtype, is_integer
from fused_softmax.blocks.scalars import all_of
from fused_softmax.blocks.tile import Tile, require_atomic_target, require_index, require_matrix, require_tile
from fused_softmax.runtime.language.kernel import Trace, require_whole_block
from fused_softmax.runtime.language.tracing import Buffer, Expr, when
from fused_softmax.runtime.targets import VECTOR_BYTES


class Fragment(RegisterTile):
    """A tile in registers, spread over threads as its layout says. Make it inside `T.Kernel`.

    The rows of which a thread holds a part are its *slots*. *Row values* are a small buffer with one value
    per slot. Reductions return them, and methods such as `scale_rows` take them. Index them by slot, never by
    row. Fragments whose threads hold the same rows can share row values.

    Row values are float32, or float64 for a float64 fragment. An integer fragment's `row_max`, `row_sum` and
    `load_row_values` keep integers exact, in 64 bits, and it refuses the methods that need `-inf` or `exp`.

    A reduction or a `copy_to` is refused when the kernel is built if, under a condition on the thread index,
    only some of the threads that it needs would reach it. In a `@kernel`, one that crosses warps needs the
    whole block. A condition on loaded values can only be judged by a run in the emulator.

    Args:
        layout: A `FragmentLayout`. A block with more threads than `layout.lanes` holds several independent
            tiles, one per run of that many threads.
        dtype: The elements' dtype, by name.

    Raises:
        ValueError: The kernel's threads are not a multiple of `layout.lanes`, or not all along x.

    Members:
        load, store, atomic_add, copy_to, zero, apply, apply_with_rows, add, multiply, combine,
        scale_and_mask, keep_spans, row_max, row_sum, row_argmax, row_top_k, column_sum, row_values,
        load_row_values, store_row_values, scale_rows, shift_rows, combine_rows, exp_diff, each_slot, row,
        leads_its_rows

    Example:
        p, dp, total = Fragment(layout), Fragment(layout), Fragment(layout)
        total.zero()
        for step in T.serial(steps):
            p.load(Tile(y, (top, step * layout.cols)))
            dp.load(Tile(dy, (top, step * layout.cols)))
            dp.multiply(p)
            total.add(dp)
        delta = total.row_sum()
        for step in T.serial(steps):
            ...
            dp.shift_rows(delta)
            dp.multiply(p)
            dp.store(Tile(dx, (top, step * layout.cols)))
    """

    @T.inline
    def load(self, tile: Tile, fill: Expr = 0) -> None:
        """Loads from a `Tile`, and converts the dtype. Elements beyond the edge of `tile` become `fill`."""
        width = self._vector_width(tile)
        dtype = tile.buffer.dtype
        fills_late = T.meta_var(is_integer(dtype) and not is_integer(self.dtype))  # no integer holds -inf
        padding = T.cast(0 if fills_late else fill, dtype)
        # Converting only after the last load keeps all of them in flight together.
        raw = T.alloc_local((self.layout.registers,), dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.position(vector * width)
            for i in T.unroll(width):
                raw[vector * width + i] = padding
            if tile.contains(row, column):  # a vectorised T.if_then_else may load before it tests
                for i in T.vectorized(width):
                    raw[vector * width + i] = tile.buffer[tile.index(row, column + i)]
        for register in T.unroll(self.layout.registers):
            self[register] = raw[register]
        if fills_late:
            own_fill = T.cast(fill, self.dtype)
            self.apply(lambda value, *position: T.Select(tile.contains(*position), value, own_fill))

    @T.inline
    def store(self, tile: Tile) -> None:
        """Stores to a `Tile`, and converts the dtype. Elements beyond the edge of `tile` are dropped."""
        width = self._stored_width(tile)
        raw = T.alloc_local((width,), tile.buffer.dtype)
        for vector in T.unroll(self.layout.registers // width):
            row, column = self.position(vector * width)
            for i in T.unroll(width):
                raw[i] = self[vector * width + i]
            if tile.contains(row, column):
                index = T.meta_var(tile.in_row(row))
                if self.parts[1] > 1 and width > 1:  # TileLang cannot tell where a warpgroup's strip starts
                    T.evaluate(T.assume(column % width == 0))
                for i in T.vectorized(width):
                    tile.buffer[index(column + i)] = raw[i]

    @T.inline
    def atomic_add(self, tile: Tile) -> None:
        """Adds the fragment to `tile` by atomic additions, within that tile's edges.

        Raises:
            ValueError: `tile` is not float32, or not in global memory.

        Example:
            dq_part.atomic_add(Tile(dq, (b, h, top, 0), vector=2))
        """
        width = self._atomic_width(tile)
        layout = self.layout
        run = T.alloc_local((width,), "float32")
        for slot in self.each_slot():  # row by row, so that each address is computed once
            if tile.has_row(self.row(slot)):
                index = T.meta_var(tile.in_row(self.row(slot)))
                for vector in T.unroll(layout.registers // self.slots // width):
                    register = layout.register(slot, vector * width)
                    column = self.position(register)[1]
                    for i in list(range(width)):
                        run[i] = self[register + i]
                    if column < tile.extent[1]:
                        add = T.meta_var(T.atomic_addx2 if width == 2 else T.atomic_add)
                        add(tile.buffer[index(column)], run[0])

    @T.inline
    def copy_to(self, target: "Fragment") -> None:
        """Copies the values to the fragment `target`, and converts the dtype.

        If the layouts agree, the values stay in registers. Otherwise they pass through shared memory, and the
        whole block must make the call.

        Raises:
            ValueError: `target` has another shape or number of lanes, or the layouts differ and one of the
                fragments is in strips.

        Example:
            s.copy_to(p)
        """
        if target._distribution == self._distribution:
            for register in T.unroll(self.layout.registers):
                target[register] = self[register]
        else:
            staging = self._staging_for(target)
            T.sync_threads()  # in a loop, others may still be reading the previous tile
            self.store(staging)
            T.sync_threads()
            target.load(staging)

    def row_argmax(self, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)) -> Pick:
        """Returns the best element of each row: the one `Pick` of `row_top_k(1, mask, origin)`.

        Example:
            best = scores.row_argmax()
        """
        return self.row_top_k(1, mask, origin)[0]

    def row_top_k(self, k: int, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)) -> list[Pick]:
        """Returns the `k` largest elements of each row with their columns, and leaves the fragment as it is.

        The order is that of PyTorch's stable, descending sort: a NaN is the largest, and the first among
        equals wins. No column is picked twice. Each pick costs two row reductions, so keep `k` small.
        The call needs as many registers again as a float32 fragment.

        A fragment does not remember what was masked, or what lay beyond a tensor's edge. Pass a `mask`, with
        `Bounds` for the edge: what it drops is never picked, not even in place of a `-inf`.

        Args:
            k: How many elements to pick, from 1 to the number of columns.
            mask: A `Mask`. None keeps every element.
            origin: The (row, column) of the tile's corner, in the mask's coordinates. The picks' columns are
                in those too.

        Returns:
            A list of `k` of `Pick`, the best first. Where a row runs out of elements, the column is -1.

        Raises:
            TypeError: The fragment holds integers.
            ValueError: `k` is not such a Python integer, or `row_max` would be refused.

        Example:
            first, second = p.row_top_k(2, real, corner)
        """
        self._require_floats("a pick")
        if not isinstance(k, int) or not 1 <= k <= self.shape[1]:
            raise ValueError(f"k must be a Python integer from 1 to the {self.shape[1]} columns, not {k}")
        return best_of_rows(self, k, keeps_in_tile(mask, origin), origin[1])

    def column_sum(self, mask: Mask | None = None, origin: tuple[Expr, Expr] = (0, 0)) -> ColumnSums:
        """Returns the sum of each column, over all the lanes and warps that share it, as `ColumnSums`.

        The sums have the dtype of `row_sum`'s. If the fragment spans warps, the whole block must make the
        call, except for a Hopper `Accumulator`, whose warps each sum their own rows.

        Args:
            mask: A `Mask` of the elements to add, such as `Bounds` for the rows that exist. None keeps all.
            origin: The (row, column) of the tile's corner, in the mask's coordinates.

        Raises:
            ValueError: Only some of a column's threads would reach the call.

        Example:
            p.column_sum(real, corner).atomic_add(Tile.row_vector(load))
        """
        return ColumnSums(self, keeps_in_tile(mask, origin), self._lanes_summing_columns)

    def load_row_values(
        self, buffer: Buffer, origin: tuple[Expr, ...], fill: Expr = 0.0, *, axis: int = -1
    ) -> Buffer:
        """Returns row values that are read along one axis of a tensor.

        Args:
            buffer: The tensor.
            origin: The index in `buffer` of row 0's value, with an entry per dimension.
            fill: The value of the rows that lie past the end of the axis.
            axis: The dimension of `buffer` along which the rows are counted.

        Example:
            ds.shift_rows(ds.load_row_values(delta, (b, h, top)))
        """
        _require_line(buffer, origin, axis)
        dtype = exact_dtype(buffer.dtype) if is_integer(self.dtype) else self.accumulator
        values = self._new_row_values(dtype, fill)
        with self.each_slot() as slot:
            index = list(origin)
            index[axis] += self.row(slot)
            with when(index[axis] < buffer.shape[axis]):
                T.buffer_store(values, T.cast(buffer[tuple(index)], dtype), [slot])
        return values

    def store_row_values(
        self, values: Buffer, buffer: Buffer, origin: tuple[Expr, ...], *, axis: int = -1
    ) -> None:
        """Writes row values along one axis of a tensor. Rows past the end of that axis are dropped.

        Args:
            values: The row values.
            buffer: The tensor.
            origin: The index in `buffer` of row 0's value, with an entry per dimension.
            axis: The dimension of `buffer` along which the rows are counted.

        Example:
            scores.store_row_values(state.finish().lse, lse, (top,))
        """
        self.require_own(values, "values")
        _require_line(buffer, origin, axis)
        with self.each_slot() as slot:
            index = list(origin)
            index[axis] += self.row(slot)
            with when(all_of(self.leads_its_rows, index[axis] < buffer.shape[axis])):
                T.buffer_store(buffer, T.cast(values[slot], buffer.dtype), index)

    @property
    def _lanes_summing_columns(self) -> int:
        return self.layout.lanes

    def _vector_width(self, tile: Tile) -> int:
        require_tile(tile)
        width = math.gcd(self.layout.run, tile.vector, VECTOR_BYTES // tile.buffer.dtype.bytes)
        tile.require_vectors(width)
        return width

    def _stored_width(self, tile: Tile) -> int:
        require_matrix(tile, "tile")
        return self._vector_width(tile)

    def _atomic_width(self, tile: Tile) -> int:
        require_atomic_target(tile)
        return math.gcd(self._stored_width(tile), 2)

    def _staging_for(self, target: "Fragment") -> Tile:
        if {self.parts, target.parts} != {(1, 1)}:
            raise ValueError(f"target must also be {self._distribution}: otherwise, store and load a tile")
        if Trace.current():
            require_whole_block("copy_to between layouts")
        rows, cols = self.shape
        lanes = self.layout.lanes
        if target.shape != self.shape or target.layout.lanes != lanes:
            raise ValueError(f"target must also be {rows}x{cols} on {lanes} lanes, not {target.layout!r}")
        tiles = T.get_thread_extent() // lanes
        require_block_together([Lanes(lanes, index * lanes) for index in range(tiles)])
        buffer = T.alloc_shared((tiles, rows, cols), target.dtype)
        return Tile(buffer, (T.get_thread_binding() // lanes, 0, 0), vector=cols)


def _require_line(buffer: Buffer, origin: tuple[Expr, ...], axis: int) -> None:
    require_index("origin", origin, buffer)
    rank = len(buffer.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be one of the {rank} dimensions of {buffer.name}, not {axis}")
