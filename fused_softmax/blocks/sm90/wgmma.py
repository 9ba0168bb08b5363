"""Asynchronous tensor-core products, and the fragments that they take and give."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARPGROUP
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.scores import Elementwise
from fused_softmax.blocks.sm90.roles import Roles
from fused_softmax.blocks.sm90.shared import HALF, SwizzledTile
from fused_softmax.runtime.inline_ptx import Registers, asm
from fused_softmax.runtime.tracing import Expr, rolled

ROWS, DEPTH = 64, 16  # of one instruction
_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_SWIZZLES = {64: 1, 32: 2}  # elements in a line -> the descriptor's code


class Accumulator(Fragment):
    """A float32 tile on all the consumers. Warpgroups take 64 rows each, or else strips of the columns."""

    def __init__(self, roles: Roles, rows: int, cols: int, in_parts: bool = False) -> None:
        """With `in_parts`, passes over the elements are loops: slower, but a costly one does not spill."""
        self._in_parts = in_parts
        self.tile_cols, strips = cols, roles.warpgroups * ROWS // rows
        super().__init__(FragmentLayout.tensor_core(ROWS, cols // strips, WARPGROUP))
        self.origin = (0, roles.warpgroup * self.layout.cols) if strips > 1 else (roles.warpgroup * ROWS, 0)

    def apply(self, function: Elementwise) -> None:
        with self.each_part() as (count, passed), T.unroll(count) as register:
            row, column = self.position(register)
            self[register] = function(self[register], row, column + passed)

    @contextmanager
    def each_part(self, *alike: "Accumulator") -> Iterator[tuple[int, Expr]]:
        """How many registers to work on, from the first, and by how many columns their positions have moved.

        A loop cannot index registers, so each part is rotated to the front.
        """
        count, cols = self.layout.registers, self.layout.cols
        if not self._in_parts:
            yield count, 0
            return
        width = 32 if cols >= 128 and cols % 32 == 0 else 16
        with rolled(cols // width) as part:
            yield width // 2, part * width
            for fragment in (self, *alike):
                before = Fragment(self.layout)
                fragment.copy_to(before)
                with T.unroll(count) as register:
                    fragment[register] = before[(register + width // 2) % count]

    def registers(self, access: str) -> Registers:
        return Registers(self.buffer, self.layout.registers, access=access)


class HalfFragment:
    """An accumulator's values rounded to 16 bits, two in a register: wgmma's left operand, or a result."""

    def __init__(self, source: Fragment, dtype: str) -> None:
        self.source, self.dtype, self.count = source, dtype, source.layout.registers // 2
        self.buffer = T.alloc_local((self.count,), "uint32")

    def convert(self) -> "HalfFragment":
        """Takes the accumulator's current values."""
        with T.unroll(self.count) as pair:
            low, high = self.source[2 * pair], self.source[2 * pair + 1]
            word = asm(
                f"cvt.rn.{_TYPES[self.dtype]}x2.f32 $r, $0, $1;", high, low, result="uint32", pure=True
            )
            T.buffer_store(self.buffer, word, [pair])
        return self


def start_product(
    result: Accumulator,
    a: SwizzledTile | HalfFragment,
    b: SwizzledTile,
    transpose_a: bool = False,
    transpose_b: bool = False,
    clear: bool = False,
) -> None:
    """Adds `a @ b` to `result`, or with `clear` replaces it. `await_product` completes it."""
    right, kind = _Descriptor(b, transpose_b, result.origin[1]), _TYPES[b.dtype]
    opcode = f"wgmma.mma_async.sync.aligned.m{ROWS}n{result.layout.cols}k{DEPTH}.f32.{kind}.{kind}"
    lines, operands = ["wgmma.fence.sync.aligned;"], [result.registers("=" if clear else "+"), right.start]
    if isinstance(a, HalfFragment):
        left, depth = None, a.source.layout.cols
        operands += [Registers(a.buffer, 4, first) for first in range(0, a.count, 4)]
    else:
        left = _Descriptor(a, not transpose_a, result.origin[0])
        depth = min(left.depth, right.depth)
        operands.append(left.start)

    for k in range(0, depth, DEPTH):
        lines += [right.build("b", "$1", k), left.build("a", "$2", k) if left else ""]
        transposes = ", ".join(str(int(not side.k_major)) for side in (left, right) if side)
        first = "a" if left else f"{{${2 + k // DEPTH}}}"
        lines.append(f"{opcode} {{$0}}, {first}, b, {int(k > 0 or not clear)}, 1, 1, {transposes};")
    asm(f"{{ .reg .b64 a, b; {' '.join(lines)} wgmma.commit_group.sync.aligned; }}", *operands)


def await_product(*results: Accumulator, later: int = 0) -> None:
    """Products end in order, and the `later` ones stay in flight."""
    asm(f"wgmma.wait_group.sync.aligned {later};", *(result.registers("+") for result in results))


@dataclass(frozen=True)
class _Descriptor:
    """It is `k_major` if the sum runs along the tile's rows. Across the sum, the product starts at `first`.

    Its fields count 16-byte units. Outside a cluster, every shared address fits its field.
    """

    tile: SwizzledTile
    k_major: bool
    first: Expr

    @property
    def depth(self) -> int:
        return self.tile.width if self.k_major else self.tile.rows

    @property
    def start(self) -> Expr:
        tile = self.tile
        corner = self.first * (tile.line if self.k_major else tile.rows) * HALF  # whole rows, or whole panels
        address = tile.first_stage // 16 + tile.stage * (tile.bytes // 16) + corner // 16
        to_next_panel = 1 if self.k_major else tile.offset(0, tile.line) // 16
        high = _SWIZZLES[tile.line] << 30 | tile.offset(8, 0) // 16
        return asm(
            f"mov.b64 $r, {{$0, {high}}};", address + (to_next_panel << 16), result="uint64", pure=True
        )

    def build(self, name: str, start: str, k: int) -> str:
        """A 64-bit addition is one uniform instruction, and setting the two halves is two."""
        offset = self.tile.offset(0, k) if self.k_major else self.tile.offset(k, 0)
        return f"add.s64 {name}, {start}, {offset // 16};"
