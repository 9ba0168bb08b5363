"""Atomic additions of an accumulator to float32 sums that are kept in the order of its registers.

A *slab* is 16 rows. It is stored as one *group* of 8 columns after another, and in a group each lane has four
floats. So a warp's instruction adds to consecutive addresses, where row-major sums would take twice the L2
sectors.
"""

import tilelang.language as T

from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.packed_fragment import GROUP
from fused_softmax.blocks.scalars import clamp
from fused_softmax.runtime.language.inline_ptx import Registers, asm
from fused_softmax.runtime.language.tracing import Expr, settled, when

PER_LANE = 4  # the floats that a lane has in a group
_FLOAT_BYTES = 4
GROUP_FLOATS = WARP * PER_LANE


def place_in_group(register: Expr, vector: int) -> Expr:
    """Where one of this lane's four floats is, if an instruction adds `vector` of them: 1 or 4."""
    return register // vector * WARP * vector + lane() * vector + register % vector


def groups_before(source: Fragment, columns: int) -> Expr:
    """How many of this warp's groups lie in the tile's first `columns`."""
    own = source.layout.cols // GROUP
    return own if columns >= source.shape[1] else clamp((columns - source.origin[1]) // GROUP, 0, own)


def add_slab(source: Fragment, slab: int, target: Expr, columns: int, vector: int) -> None:
    """Adds one of this warp's slabs, within the tile's first `columns`, from the global address `target`."""
    layout = source.layout
    wanted = groups_before(source, columns)
    values = T.alloc_local((vector,), "float32")
    own = settled(target + T.Cast("uint64", _FLOAT_BYTES * place_in_group(0, vector)))
    add = "red.global.add.f32 [$0], $1;" if vector == 1 else f"red.global.add.v{vector}.f32 [$0], {{$1}};"
    with T.unroll(layout.cols // GROUP) as group, when(group < wanted), T.unroll(PER_LANE // vector) as part:
        with T.unroll(vector) as i:
            T.buffer_store(values, source[layout.register(2 * slab, 2 * group) + part * vector + i], [i])
        offset = group * GROUP_FLOATS + part * WARP * vector
        asm(add, own + T.Cast("uint64", _FLOAT_BYTES * offset), Registers(values, vector))
