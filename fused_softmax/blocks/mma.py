"""Matrix products by mma.sync, which every GPU from sm_80 on has, and the fragments that they take."""

from typing import Any

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP
from fused_softmax.blocks.layout import MMA_ROWS, FragmentLayout
from fused_softmax.blocks.shared_tile import SharedTile
from fused_softmax.runtime.kernel import require_whole_block
from fused_softmax.runtime.tracing import Buffer, Expr, threads_here

HALF_TYPES = ("float16", "bfloat16")
Shape = tuple[int, int]
_MMA_COLS = 8


class MmaFragment(Fragment):
    """A fragment on all the threads that make it: `gemm`'s result, or in 16 bits its left operand.

    Warps take 16 rows or more each. In a float32 one with fewer, they also take strips of the columns.
    `buffer` also serves `T.gemm` under `GemmWarpPolicy.FullRow`. Give it to nothing else: under automatic
    warp specialisation on sm_90a, TileLang silently drops its other operations on a pinned layout.
    """

    def __init__(self, rows: int, cols: int, dtype: str = "float32") -> None:
        lanes = threads = threads_here()
        if dtype == "float32" and 0 < rows // MMA_ROWS * WARP < threads:
            lanes = rows // MMA_ROWS * WARP
            if rows % MMA_ROWS or threads % lanes or cols % (threads // lanes * _MMA_COLS):
                raise ValueError(
                    f"rows={rows}, cols={cols} do not divide among {threads} threads: give each warp a whole "
                    f"number of {MMA_ROWS}x{_MMA_COLS} blocks, or use fewer threads"
                )
            self.parts, cols = (1, threads // lanes), cols * lanes // threads
            self.origin = 0, T.get_thread_binding() // lanes * cols
        super().__init__(FragmentLayout.tensor_core(rows, cols, lanes), dtype)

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
        layout, square = self.layout, FragmentLayout.tensor_core(MMA_ROWS, MMA_ROWS)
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


def gemm(
    result: MmaFragment,
    a: SharedTile | MmaFragment,
    b: SharedTile,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Adds `a @ b` to `result`, or with `clear` replaces it. The whole block calls it."""
    if not isinstance(result, MmaFragment) or result.dtype != "float32":
        raise TypeError("result must be a float32 MmaFragment")
    if not isinstance(a, SharedTile | MmaFragment):
        raise TypeError("a must be a SharedTile or a 16-bit MmaFragment: use start_load or copy_to for one")
    if not isinstance(b, SharedTile):
        raise TypeError("b must be a SharedTile: use start_load, or store a fragment in one")
    if transpose_a and isinstance(a, MmaFragment):
        raise ValueError("transpose_a needs a in shared memory: store the fragment in a SharedTile")
    a_shape = a.extent if isinstance(a, SharedTile) else a.shape
    check_product(result.shape, a_shape[:: -1 if transpose_a else 1], b.extent[:: -1 if transpose_b else 1])
    check_operand_types(str(a.buffer.dtype), str(b.buffer.dtype))
    require_whole_block("gemm")
    policy = T.GemmWarpPolicy.FullRow
    T.evaluate(T.gemm(a.buffer, b.region, result.buffer, transpose_a, transpose_b, policy, clear))


def check_product(result: Shape, a: tuple[int, ...], b: tuple[int, ...]) -> None:
    """The operands' shapes are those after any transposition."""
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
