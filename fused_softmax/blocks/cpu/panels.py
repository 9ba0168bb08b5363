"""Matrix products on the CPU. Operands of any dtype and strides are first packed into dense panels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.cpu.tiles import call, start_of
from fused_softmax.runtime.tracing import Buffer, Expr

WIDEST_VECTOR = 16
PREFETCH_ROWS = 16  # how far ahead `dot_rows` and `add_weighted_rows` prefetch


@dataclass(frozen=True)
class TensorRows:
    """A list of `count` rows of `tensor`, each along its last dimension, at any element `offsets`."""

    tensor: Buffer
    offsets: Buffer
    count: Expr
    float8: str = ""  # what the tensor's bytes are, if not its declared type

    @property
    def dim(self) -> Expr:
        return self.tensor.shape[-1]

    @property
    def arguments(self) -> tuple[Expr, ...]:
        base = start_of(self.tensor)
        base = T.call_extern("handle", f"(const {self.float8}*)", base) if self.float8 else base
        return base, start_of(self.offsets), self.count, self.dim


@T.macro
def rows_of(
    tensor: Buffer, index: Callable[[Expr], tuple[Expr, ...]], count: Expr, capacity: int
) -> TensorRows:
    """Lists `count` rows of a tensor, where row `i` is `tensor[*index(i), :]`."""
    offsets = T.alloc_local((capacity,), "int64")
    for i in T.serial(count):
        offsets[i] = _offset(tensor, index(i))
    return TensorRows(tensor, offsets, count)


def _offset(tensor: Buffer, index: tuple[Expr, ...]) -> Expr:
    return sum(T.cast(i, "int64") * stride for i, stride in zip(index, tensor.strides[:-1], strict=True))


@dataclass(frozen=True)
class Panel:
    """A packed `rows` x `cols` matmul operand, row-major unless `transposed`. See include/panels.h."""

    address: Expr
    pitch: Expr
    rows: Expr
    cols: Expr
    paired: bool = False
    transposed: bool = False

    @property
    def t(self) -> "Panel":
        return replace(self, rows=self.cols, cols=self.rows, transposed=not self.transposed)


def panel_of(tile: Columns) -> Panel:
    return Panel(start_of(tile.buffer), tile.slots, tile.count, tile.slots)


def multiply(
    a: Panel, b: Panel, into: Panel, accumulate: bool = False, prefetch: TensorRows | None = None
) -> None:
    """into = a b, or into += a b. Meanwhile, the rows of `prefetch` are brought into the cache.

    Only `a` may be transposed. The rows of `b` and `into` must be padded to whole vectors.
    """
    a_steps = (1, a.pitch) if a.transposed else (a.pitch, 1)
    operands = (into.address, into.pitch, a.address, *a_steps, b.address, b.pitch)
    call(
        f"multiply<{int(a.paired)}>",
        *operands,
        a.rows,
        b.cols,
        a.cols,
        accumulate,
        *(prefetch.arguments if prefetch else ()),
    )


def dot_rows(a: Panel, b: TensorRows, heads: Expr, into: Rows) -> None:
    """into = a b^T, for an `a` of few rows, which are divided equally among `heads` adjacent heads of `b`.

    `b` is read in place. Its rows beyond the columns of `into` are only prefetched.
    """
    panels = (start_of(into.buffer), into.capacity, a.address, a.pitch, a.rows)
    call(f"dot_rows<{int(a.paired)}>", *panels, *b.arguments, into.count, heads, b.tensor.strides[-2])


def add_weighted_rows(weights: Rows, b: TensorRows, heads: Expr, into: Rows, paired: bool) -> None:
    """into += weights b, with heads and prefetching as in `dot_rows`. If `paired`, it spoils `weights`."""
    panels = (
        start_of(into.buffer),
        into.capacity,
        start_of(weights.buffer),
        weights.capacity,
        weights.in_use,
    )
    call(
        f"add_weighted_rows<{int(paired)}>", *panels, *b.arguments, weights.count, heads, b.tensor.strides[-2]
    )


@dataclass(frozen=True)
class Packer:
    """Packs rows of up to `max_dim` elements into panels of float32, or if `paired` of bfloat16 pairs."""

    paired: bool
    max_dim: int

    def along_rows(self, rows: TensorRows) -> Panel:
        """Packs rows for a matmul that sums along each row, as K in K Q^T."""
        return self._pack("pack_rows", rows, _whole_vectors((rows.dim + 1) >> 1 if self.paired else rows.dim))

    def across_rows(self, rows: TensorRows) -> Panel:
        """Packs rows for a matmul that sums across the rows, as V in P V."""
        return self._pack("pack_across_rows", rows, _whole_vectors(rows.dim))

    def as_columns(self, rows: TensorRows) -> Panel:
        """Packs the rows' transpose, padded to a whole vector with zeros, as Q^T in K Q^T."""
        return replace(
            self._pack("pack_columns", rows, rows.offsets.shape[0]), rows=rows.dim, cols=rows.count
        )

    def across_lines(self, tile: Columns, slots: Expr) -> Panel:
        """Packs a transposed tile's first `slots` rows for a matmul that sums over its columns: P in P V."""
        panel = replace(panel_of(tile), cols=slots)
        if not self.paired:
            return panel
        words = start_of(T.alloc_local((tile.capacity // 2 * tile.slots,), "float32"))
        call("pair_lines", words, start_of(tile.buffer), tile.slots, tile.count)
        return replace(panel, address=words, paired=True)

    def along_lines(self, tile: Columns, slots: Expr) -> Panel:
        """Packs a transposed tile for a matmul that sums over its first `slots` rows: P in P^T dO."""
        panel = replace(panel_of(tile), cols=slots)
        if not self.paired:
            return panel
        words = start_of(T.alloc_local((tile.capacity * tile.slots // 2,), "float32"))
        call("pair_along_lines", words, start_of(tile.buffer), tile.slots, tile.count)
        return replace(panel, address=words, pitch=tile.slots // 2, paired=True)

    def _pack(self, primitive: str, rows: TensorRows, pitch: Expr) -> Panel:
        words = start_of(T.alloc_local((rows.offsets.shape[0] * self.max_dim,), "float32"))
        call(f"{primitive}<{int(self.paired)}>", words, pitch, *rows.arguments)
        return Panel(words, pitch, rows.count, rows.dim, self.paired)


def unpack_columns(tile: Columns, into: TensorRows) -> None:
    call("unpack_columns", start_of(tile.buffer), tile.slots, *into.arguments)


def _whole_vectors(words: Expr) -> Expr:
    return (words + WIDEST_VECTOR - 1) & -WIDEST_VECTOR
