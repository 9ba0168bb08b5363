"""Asynchronous matrix products by wgmma."""

from dataclasses import dataclass

from fused_softmax.blocks.mma import check_operand_types, check_product
from fused_softmax.blocks.packed_fragment import PTX_TYPES
from fused_softmax.blocks.scalars import swapped_if
from fused_softmax.blocks.sm90.fragments import DEPTH, ROWS, Accumulator, HalfFragment
from fused_softmax.blocks.sm90.swizzle import HALF, SwizzledTile
from fused_softmax.runtime.language.inline_ptx import Registers, asm
from fused_softmax.runtime.language.tracing import Expr

_SWIZZLES = {64: 1, 32: 2}  # elements in a line -> the descriptor's code


def start_gemm(
    result: Accumulator,
    a: SwizzledTile | HalfFragment,
    b: SwizzledTile,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Starts adding `a @ b` to `result`, by `wgmma`. All consumers call it, and `wait_gemm` completes it.

    Leave `result` and `a` alone until that wait.

    Args:
        result: An `Accumulator`, m x n.
        a: m x k: a `SwizzledTile`, or a `HalfFragment` that is not in strips.
        b: A `SwizzledTile`, k x n, of the same dtype.
        transpose_a: Says that `a` is stored as k x m. It must then be a `SwizzledTile`.
        transpose_b: Says that `b` is stored as n x k, as the keys are in Q K^T.
        clear: Replaces `result` by the product, in place of adding to it.

    Raises:
        TypeError: An operand or `result` is the wrong kind of tile.
        ValueError: Shapes or dtypes do not fit.

    Example:
        start_gemm(o, HalfFragment(s, dtype), v.arrived(n))
        wait_gemm(o)
    """
    depth = _checked_depth(result, a, b, transpose_a, transpose_b)
    right = _Descriptor(b, transpose_b, result.origin[1])
    kind = PTX_TYPES[b.dtype]
    opcode = f"wgmma.mma_async.sync.aligned.m{ROWS}n{result.layout.cols}k{DEPTH}.f32.{kind}.{kind}"
    lines = ["wgmma.fence.sync.aligned;"]
    operands = [result.registers("=" if clear else "+"), right.start]
    if isinstance(a, HalfFragment):
        left = None
        operands += [Registers(a.buffer, 4, first) for first in range(0, a.count, 4)]
    else:
        left = _Descriptor(a, not transpose_a, result.origin[0])
        operands.append(left.start)

    for k in range(0, depth, DEPTH):
        lines += [right.build("b", "$1", k), left.build("a", "$2", k) if left else ""]
        transposes = ", ".join(str(int(not side.k_major)) for side in (left, right) if side)
        first = "a" if left else f"{{${2 + k // DEPTH}}}"
        accumulates = k > 0 or not clear
        lines.append(f"{opcode} {{$0}}, {first}, b, {accumulates:d}, 1, 1, {transposes};")
    asm(f"{{ .reg .b64 a, b; {' '.join(lines)} wgmma.commit_group.sync.aligned; }}", *operands)


def wait_gemm(*results: Accumulator, pending: int = 0) -> None:
    """Waits for products that `start_gemm` started. They complete in the order in which they started.

    Args:
        *results: The `Accumulator`s that are complete afterwards, and may then be read.
        pending: How many of the latest products may still be running.

    Raises:
        TypeError: No accumulator is named.

    Example:
        wait_gemm(s)
        k.release(n)
    """
    if not results or not all(isinstance(result, Accumulator) for result in results):
        raise TypeError("results must be the Accumulators that are complete afterwards: name at least one")
    asm(f"wgmma.wait_group.sync.aligned {pending};", *(result.registers("+") for result in results))


def _checked_depth(
    result: Accumulator, a: SwizzledTile | HalfFragment, b: SwizzledTile, transpose_a: bool, transpose_b: bool
) -> int:
    if not isinstance(result, Accumulator):
        raise TypeError("result must be an Accumulator")
    if not isinstance(a, SwizzledTile | HalfFragment):
        raise TypeError("a must be pipeline[step], a SwizzledTile, or HalfFragment(accumulator, dtype)")
    if not isinstance(b, SwizzledTile):
        raise TypeError("b must be pipeline[step] or a SwizzledTile: store a HalfFragment in one")
    if isinstance(a, HalfFragment) and (transpose_a or a.source.parts[1] > 1):
        raise ValueError("a in registers cannot be transposed or in strips: store it in a SwizzledTile")
    a_shape = a.shape if isinstance(a, HalfFragment) else swapped_if(transpose_a, (a.rows, a.cols))
    check_product(result.shape, a_shape, swapped_if(transpose_b, (b.rows, b.cols)))
    check_operand_types(a.dtype, b.dtype)
    if result.parts[1] > 1 and not transpose_b and result.layout.cols % b.line:
        raise ValueError(
            f"result's strips of {result.layout.cols} columns would start inside b's lines of {b.line}: "
            "make them a multiple of 32 columns, and give b swizzle=64"
        )
    return a_shape[1]


@dataclass(frozen=True)
class _Descriptor:
    """A matrix descriptor. In a `k_major` tile, k runs along the rows. Along m or n, it starts at `first`.

    Its fields count 16-byte units. Outside a cluster, every shared address fits its field.
    """

    tile: SwizzledTile
    k_major: bool
    first: Expr

    @property
    def start(self) -> Expr:
        tile = self.tile
        corner = self.first * (tile.line if self.k_major else tile.rows) * HALF  # whole rows, or whole panels
        address = tile.first_stage // 16 + tile.stage * (tile.bytes // 16) + corner // 16
        to_next_panel = 1 if self.k_major else tile.offset(0, tile.line) // 16
        high = (_SWIZZLES[tile.line] << 30) | tile.offset(8, 0) // 16
        return asm(
            f"mov.b64 $r, {{$0, {high}}};", address + (to_next_panel << 16), result="uint64", pure=True
        )

    def build(self, name: str, start: str, k: int) -> str:
        """PTX for the descriptor at `k`. A 64-bit addition is one instruction; setting both halves is two."""
        offset = self.tile.offset(0, k) if self.k_major else self.tile.offset(k, 0)
        return f"add.s64 {name}, {start}, {offset // 16};"
