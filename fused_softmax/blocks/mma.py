"""Matrix products by mma.sync, which every GPU from sm_80 on has, and the fragments that they take."""

import math
from typing import Any, NamedTuple

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.layout import MMA_ROWS, FragmentLayout
from fused_softmax.blocks.packed_fragment import GROUP, PTX_TYPES, PackedFragment
from fused_softmax.blocks.scalars import swapped_if
from fused_softmax.blocks.shared_tile import SharedTile
from fused_softmax.runtime.language.inline_ptx import Registers, asm
from fused_softmax.runtime.language.kernel import require_whole_block
from fused_softmax.runtime.language.tracing import Buffer, Expr, threads_here

HALF_TYPES = tuple(PTX_TYPES)
Shape = tuple[int, int]
_DEPTH = 16  # of one instruction


class MmaFragment(Fragment):
    """A `Fragment` in the tensor cores' layout: the result of `gemm`, or in 16 bits its left operand.

    It is spread over all the threads that make it, and each warp has a multiple of 16 rows. If a float32
    fragment has too few rows for that, the warps also divide the columns into *strips*. No warp then holds a
    whole row, so row reductions are refused, and so is `copy_to` another layout.

    Args:
        rows, cols: The shape.
        dtype: "float32" for a result, or "float16" or "bfloat16" for a left operand.
        strips: The number of strips. None takes the fewest that give each warp 16 rows.

    Attributes:
        buffer: With the default `strips`, an accumulator or a 16-bit left operand for TileLang's own
            `T.gemm`, under `policy=T.GemmWarpPolicy.FullRow`, and on sm_90a with 64 rows per warpgroup. Give
            it to nothing else: under automatic warp specialisation on sm_90a, TileLang silently drops
            `T.copy`, `T.fill` and `T.Parallel` on it.

    Raises:
        ValueError: The shape does not divide among the warps.

    Members:
        squarest

    Example:
        s, p, o = MmaFragment(TILE, TILE), MmaFragment(TILE, TILE, "float16"), MmaFragment(TILE, DIM)
    """

    def __init__(self, rows: int, cols: int, dtype: str = "float32", *, strips: int | None = None) -> None:
        threads = threads_here()
        if strips is None:
            may_split = dtype == "float32" and rows >= MMA_ROWS
            strips = math.ceil(threads / (rows // MMA_ROWS * WARP)) if may_split else 1
        if strips > 1:
            if dtype != "float32" or not _divides(rows, cols, threads, strips):
                raise ValueError(
                    f"rows={rows}, cols={cols} do not divide among {threads} threads: give each warp a whole "
                    f"number of {MMA_ROWS}x{GROUP} blocks of float32, or use fewer threads"
                )
            self.parts = 1, strips
            self.origin = 0, T.get_thread_binding() // (threads // strips) * (cols // strips)
        super().__init__(FragmentLayout.tensor_core(rows, cols // strips, threads // strips), dtype)

    @classmethod
    def squarest(cls, rows: int, cols: int) -> "MmaFragment":
        """Returns a float32 `rows` x `cols` fragment in the strips that make `gemm` read the least.

        That is when the warps' parts are nearly square.

        Example:
            result = MmaFragment.squarest(32, 32)
            gemm(result, operands.stage(0), operands.stage(1), clear=True)
        """
        threads = threads_here()
        warps = threads // WARP
        possible = [strips for strips in range(warps, 0, -1) if _divides(rows, cols, threads, strips)]
        strips = min(possible, key=lambda strips: rows * strips // warps + cols // strips, default=None)
        return cls(rows, cols, strips=strips)

    def _allocate(self) -> Buffer:
        buffer = T.alloc_fragment(self.shape, self.dtype)
        pinned = self._as_accumulator() if self.dtype == "float32" else self._as_left_operand()
        T.annotate_layout({buffer: pinned})  # so that TileLang refuses a product that wants another
        return buffer

    def _as_accumulator(self) -> Any:
        strip = self.layout
        if self.parts == (1, 1):
            return strip.to_tilelang()
        return T.Fragment(
            self.shape,
            forward_thread_fn=lambda i, j: j // strip.cols * strip.lanes + strip.owner(i, j % strip.cols)[0],
            forward_index_fn=lambda i, j: strip.owner(i, j % strip.cols)[1],
        )

    def _as_left_operand(self) -> Any:
        """The same owners, but a warp's 16x16 blocks follow each other down the columns."""
        layout = self.layout
        square = FragmentLayout.tensor_core(MMA_ROWS, MMA_ROWS)
        blocks = layout.rows_per_lane // 2

        def register(row: Expr, column: Expr) -> Expr:
            block = column // MMA_ROWS * blocks + row // MMA_ROWS % blocks
            return block * square.registers + square.owner(row % MMA_ROWS, column % MMA_ROWS)[1]

        return T.Fragment(
            self.shape, forward_thread_fn=lambda i, j: layout.owner(i, j)[0], forward_index_fn=register
        )

    def _index(self, register: Expr) -> tuple[Expr, ...]:
        # Lowering reduces this to the register again. It must mention the thread, or TileLang
        # takes the statement for a scalar one and runs it on one thread only.
        return self.position(register)


def _divides(rows: int, cols: int, threads: int, strips: int) -> bool:
    """Whether each warp gets whole blocks of the instruction's shape."""
    if threads % (strips * WARP):
        return False
    return rows % (threads // (strips * WARP) * MMA_ROWS) == 0 and cols % (strips * GROUP) == 0


def gemm(
    result: MmaFragment,
    a: SharedTile | MmaFragment | PackedFragment,
    b: SharedTile,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Adds `a @ b` to `result`, on the tensor cores by `mma.sync`. The whole block must call it.

    Args:
        result: A float32 `MmaFragment`, m x n.
        a: m x k, in float16 or bfloat16: a `SharedTile`, or an `MmaFragment` with the rows of `result`. k is
            a multiple of 16.
        b: A `SharedTile`, k x n, of the same dtype.
        transpose_a: Says that `a` is stored as k x m. It must then be a `SharedTile`.
        transpose_b: Says that `b` is stored as n x k, as the keys are in Q K^T.
        clear: Replaces `result` by the product, in place of adding to it.

    Raises:
        TypeError: An operand or `result` is the wrong kind of tile.
        ValueError: Shapes or dtypes do not fit, or only some threads would reach the call.

    Example:
        gemm(s, q_tile, k_tile, transpose_b=True, clear=True)
        ...
        s.copy_to(p)
        gemm(o, p, v_tile)
    """
    if not isinstance(result, MmaFragment) or result.dtype != "float32":
        raise TypeError("result must be a float32 MmaFragment")
    if not isinstance(a, SharedTile | MmaFragment | PackedFragment):
        raise TypeError("a must be a SharedTile or a 16-bit MmaFragment: use start_load or copy_to for one")
    if not isinstance(b, SharedTile):
        raise TypeError("b must be a SharedTile: use start_load, or store a fragment in one")
    if transpose_a and not isinstance(a, SharedTile):
        raise ValueError("transpose_a needs a in shared memory: store the fragment in a SharedTile")
    if isinstance(a, SharedTile):
        a_shape = swapped_if(transpose_a, a.extent)
        a_dtype = str(a.buffer.dtype)
    else:
        a_shape = a.shape
        a_dtype = a.dtype
    check_product(result.shape, a_shape, swapped_if(transpose_b, b.extent))
    check_operand_types(a_dtype, str(b.buffer.dtype))
    require_whole_block("gemm")
    if isinstance(a, MmaFragment):
        a = PackedFragment(a, a.dtype)
    if isinstance(a, PackedFragment) and a.source.slots != result.slots:
        raise ValueError("the warps hold other rows of a than of result: store a in a SharedTile")
    if clear:
        result.zero()
    _Product(result, a, b, transpose_a, transpose_b).accumulate(a_shape[1])


class _Product:
    """One warp's part of a product. It loads 16x16 blocks by ldmatrix, as four matrices of 8x8.

    Lane `l` gives the address of row `l % 8` of matrix `l // 8`. The instruction wants A's matrices in the
    order down, then along the depth; and B's along the depth, then across.
    """

    def __init__(
        self,
        result: MmaFragment,
        a: SharedTile | PackedFragment,
        b: SharedTile,
        transpose_a: bool,
        transpose_b: bool,
    ) -> None:
        self._result = result
        self._a = a
        self._b = b
        self._transpose_a = transpose_a
        self._transpose_b = transpose_b
        self._blocks = result.slots // 2  # of 16 rows
        self._a_words = T.alloc_local((4 * self._blocks,), "uint32")
        self._b_words = T.alloc_local((4,), "uint32")
        self._sums = T.alloc_local((4,), "float32")

    def accumulate(self, depth: int) -> None:
        pairs, odd = divmod(self._result.layout.cols // GROUP, 2)
        with T.unroll(depth // _DEPTH) as step:
            self._load_a(step)
            if pairs:
                with T.unroll(pairs) as pair:
                    self._multiply(step, 2 * pair, groups=2)
            if odd:
                self._multiply(step, 2 * pairs, groups=1)

    def _load_a(self, step: Expr) -> None:
        a = self._a
        result = self._result
        with T.unroll(self._blocks) as block:
            if isinstance(a, PackedFragment):
                with T.unroll(4) as i:
                    T.buffer_store(self._a_words, a.buffer[a.word(2 * block, 2 * step) + i], [4 * block + i])
                return
            rows = self._blocks * MMA_ROWS
            outer = _Axis(result.lane // WARP * rows + lane() // 8 % 2 * 8, block * MMA_ROWS, rows)
            depth = _Axis(lane() // 16 * 8, step * _DEPTH, a.line)
            _load_matrices(Registers(self._a_words, 4, 4 * block, "="), a, outer, depth, self._transpose_a)

    def _multiply(self, step: Expr, first_group: Expr, groups: int) -> None:
        result = self._result
        layout = result.layout
        across = result.origin[1] + lane() // 16 * GROUP * (groups - 1)
        outer = _Axis(across, first_group * GROUP, layout.cols)
        depth = _Axis(lane() // 8 % 2 * 8, step * _DEPTH, self._b.line)
        words = Registers(self._b_words, 2 * groups, access="=")
        _load_matrices(words, self._b, outer, depth, not self._transpose_b)

        kind = PTX_TYPES[str(self._b.buffer.dtype)]
        mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{$0}}, {{$1}}, {{$2}}, {{$0}};"
        with T.unroll(self._blocks) as block, T.unroll(groups) as group:
            first = layout.register(2 * block, 2 * (first_group + group))
            with T.unroll(4) as i:
                T.buffer_store(self._sums, result[first + i], [i])
            operands = Registers(self._a_words, 4, 4 * block), Registers(self._b_words, 2, 2 * group)
            asm(mma, Registers(self._sums, 4, access="+"), *operands, pure=True)
            with T.unroll(4) as i:
                result[first + i] = self._sums[i]


class _Axis(NamedTuple):
    """Where a lane's 8x8 matrix starts along one axis of an operand: at `own + common`."""

    own: Expr  # what depends on the thread
    common: Expr  # what is known when compiling
    strip: int  # the warp's part of the axis starts at a multiple of it


def _load_matrices(words: Registers, tile: SharedTile, outer: _Axis, depth: _Axis, by_depth: bool) -> None:
    """Loads by ldmatrix. With `by_depth`, the tile's rows go along the depth, so it must transpose."""
    down, across = swapped_if(by_depth, (outer, depth))
    cursor = tile.cursor(down.own + lane() % 8, across.own, across.strip)
    opcode = f"ldmatrix.sync.aligned.m8n8.x{words.count}{'.trans' if by_depth else ''}.shared.b16"
    asm(f"{opcode} {{$0}}, [$1];", words, cursor.address(down.common, across.common))


def check_product(result: Shape, a: Shape, b: Shape) -> None:
    """Checks that `a @ b` has the shape `result`. `a` and `b` are shapes after any transposition."""
    if a[1] != b[0] or result != (a[0], b[1]):
        raise ValueError(
            f"a of {a[0]}x{a[1]} times b of {b[0]}x{b[1]} is no result of {result[0]}x{result[1]}: "
            "check the shapes, transpose_a and transpose_b"
        )
    if a[1] % MMA_ROWS:
        raise ValueError(f"a and b meet along {a[1]} elements: pad that to a multiple of {MMA_ROWS}")


def check_operand_types(a: str, b: str) -> None:
    if a != b or a not in HALF_TYPES:
        raise ValueError(f"a is {a} and b is {b}: convert them, so that both are float16 or both bfloat16")
