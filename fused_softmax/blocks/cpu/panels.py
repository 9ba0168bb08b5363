"""Matrix products on the CPU. Operands of any dtype and strides are first packed into dense panels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import tilelang.language as T

from fused_softmax.blocks.cpu.columns import Columns
from fused_softmax.blocks.cpu.rows import Rows
from fused_softmax.blocks.cpu.tiles import call, start_of, whole_vectors
from fused_softmax.runtime.language.tracing import Buffer, Expr

PACKED_STEP = 32  # kPairedDepth in include/panels.h
PREFETCH_ROWS = 32  # the furthest ahead that `dot_rows` and `add_weighted_rows` prefetch
_MANY_QUERIES = 32
_LARGE_PRODUCT = 64  # rows and columns of the result


@dataclass(frozen=True)
class TensorRows:
    """A list of `count` rows of `tensor`, each along its last dimension, at any element `offsets`."""

    tensor: Buffer
    offsets: Buffer
    count: Expr
    float8: str | None = None  # what the tensor's bytes are, if not its declared type
    first: Expr = 0  # of the offsets

    def part(self, first: Expr, count: Expr) -> "TensorRows":
        return replace(self, first=first, count=count)

    @property
    def dim(self) -> Expr:
        return self.tensor.shape[-1]

    @property
    def arguments(self) -> tuple[Expr, ...]:
        base = start_of(self.tensor)
        if self.float8:
            base = T.call_extern("handle", f"(const {self.float8}*)", base)
        return base, T.address_of(self.offsets[self.first]), self.count, self.dim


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
    instructions: str = "fma"  # as in `Packer`
    transposed: bool = False
    sums_a_head: bool = False  # as a left operand, its K dimension is the head dimension

    @property
    def t(self) -> "Panel":
        return replace(self, rows=self.cols, cols=self.rows, transposed=not self.transposed)


def panel_of(tile: Columns) -> Panel:
    return Panel(tile.address, tile.slots, tile.count, tile.slots)


def multiply(
    a: Panel, b: Panel, into: Panel, accumulate: bool = False, prefetch: TensorRows | None = None
) -> None:
    """into = a b, or into += a b. Meanwhile, the rows of `prefetch` are brought into the cache.

    Only `a` may be transposed. The rows of `b` and `into` must be padded to whole vectors.
    """
    a_steps = (1, a.pitch) if a.transposed else (a.pitch, 1)
    operands = (into.address, into.pitch, a.address, *a_steps, b.address, b.pitch)
    call(
        _primitive("multiply", a.instructions),
        *operands,
        a.rows,
        b.cols,
        a.cols,
        accumulate,
        _longest_sum(a, b),
        *(prefetch.arguments if prefetch else ()),
    )


def dot_rows(a: Panel, b: TensorRows, heads: Expr, into: Rows) -> None:
    """into = a b^T, for an `a` of few rows, which are divided equally among `heads` adjacent heads of `b`.

    `b` is read in place. Its rows beyond the columns of `into` are only prefetched.
    """
    panels = (start_of(into.buffer), into.capacity, a.address, a.pitch, a.rows)
    call(
        _primitive("dot_rows", a.instructions), *panels, *b.arguments, into.count, heads, b.tensor.strides[-2]
    )


def add_weighted_rows(weights: Rows, b: TensorRows, heads: Expr, into: Rows, instructions: str) -> None:
    """into += weights b, with heads and prefetching as in `dot_rows`. It may spoil `weights`."""
    panels = (
        start_of(into.buffer),
        into.capacity,
        start_of(weights.buffer),
        weights.capacity,
        weights.in_use,
    )
    rows = (*b.arguments, weights.count, heads, b.tensor.strides[-2])
    call(_primitive("add_weighted_rows", instructions), *panels, *rows)


def _longest_sum(a: Panel, b: Panel) -> Expr:
    """Returns the most products that a matmul adds in one chain. A long chain is quicker, and rounds more.

    These are no longer than PyTorch's, whose dot products for a few queries have several short chains.
    A small product is too little of a step's time to give up any digits for.
    """
    if not a.sums_a_head:
        return T.Select(T.min(a.rows, b.cols) >= _LARGE_PRODUCT, 128, 32)
    return T.Select(b.cols >= _MANY_QUERIES, 64, 32)


def _primitive(name: str, instructions: str) -> str:
    if instructions == "mmla" and name != "multiply":  # decode has too few rows to pay for reordering a cache
        instructions = "dot"
    return name + {"fma": "<false>", "dot": "<true>", "mmla": "_on_mmla", "amx": "_on_amx"}[instructions]


# Gives the panel of `count` packed rows from `first` on, which is a multiple of `PACKED_STEP`.
Packed = Callable[[Expr, Expr], Panel]


@dataclass(frozen=True)
class Packer:
    """Packs rows into panels of up to `words` 32-bit words, in the form that the matmul's instructions take.

    `instructions` is "fma" for float32. For pairs of bfloat16, it is "dot" (AVX-512), "mmla" (Arm) or "amx".
    """

    instructions: str
    words: int

    @property
    def paired(self) -> bool:
        return self.instructions != "fma"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds the matmuls of a task."""
        if self.instructions == "amx":
            call("configure_tiles")
        yield
        if self.instructions == "amx":
            call("release_tiles")

    def along_rows(self, rows: TensorRows) -> Packed:
        """Packs rows for a matmul that sums along each row, as K in K Q^T."""
        pitch = self._words_of(rows.dim)
        panel = self._pack("pack_rows", rows, pitch)
        return lambda first, count: replace(panel(first * pitch, count, rows.dim), sums_a_head=True)

    def across_rows(self, rows: TensorRows) -> Packed:
        """Packs rows for a matmul that sums across the rows, as dO in P^T dO."""
        pitch = whole_vectors(rows.dim)
        panel = self._pack("pack_across_rows", rows, pitch)
        shift = 1 if self.paired else 0  # two paired rows share a line
        return lambda first, count: panel((first >> shift) * pitch, count, rows.dim)

    def transposed(self, rows: TensorRows) -> Packed:
        """Packs rows whose transpose is a matmul's left operand, as V^T in V^T P^T."""
        if self.instructions != "amx":
            across = self.across_rows(rows)
            return lambda first, count: across(first, count).t
        panel = self._pack("pack_paired_columns", rows, self._words_of(rows.count))
        return lambda first, count: panel(first >> 1, rows.dim, count)

    def as_columns(self, rows: TensorRows, size: int) -> Packed:
        """Packs the transpose of every `size` rows as a right operand, as Q^T in K Q^T."""
        panel = self._pack("pack_columns", rows, size)
        return lambda first, count: panel(first * self._words_of(rows.dim), rows.dim, count)

    def few_rows(self, rows: TensorRows) -> Panel:
        """Packs the left operand of `dot_rows`."""
        if self.instructions == "amx":
            return self.as_columns(rows, rows.offsets.shape[0])(0, rows.count).t
        return self.along_rows(rows)(0, rows.count)

    def across_lines(self, tile: Columns, slots: Expr) -> Panel:
        """Packs a transposed tile's first `slots` rows for a matmul that sums over its columns: P in P V.

        That spoils the tile.
        """
        if self.paired:
            call(f"pair_lines<{tile.slots}>", tile.address, tile.count, slots)
        return replace(panel_of(tile), cols=slots, instructions=self.instructions)

    def along_lines(self, tile: Columns, slots: Expr) -> Panel:
        """Packs a transposed tile for a matmul that sums over its first `slots` rows: P in P^T dO."""
        if not self.paired:
            return replace(panel_of(tile), cols=slots)
        words = start_of(T.alloc_local((tile.capacity * tile.slots // 2,), "float32"))
        call(f"pair_along_lines<{tile.slots}>", words, tile.address, tile.count, slots)
        return Panel(words, tile.slots // 2, tile.count, slots, self.instructions)

    def _words_of(self, elements: Expr) -> Expr:
        return whole_vectors(((elements + 1) >> 1) if self.paired else elements)

    def _pack(self, primitive: str, rows: TensorRows, pitch: Expr) -> Callable[[Expr, Expr, Expr], Panel]:
        words = T.alloc_local((self.words,), "float32")
        call(f"{primitive}<{int(self.paired)}>", start_of(words), pitch, *rows.arguments)
        return lambda start, height, width: Panel(
            T.address_of(words[start]), pitch, height, width, self.instructions
        )


def unpack_columns(tile: Columns, into: TensorRows) -> None:
    call("unpack_columns", tile.address, tile.slots, *into.arguments)
