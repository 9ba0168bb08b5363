"""What Hopper's kernels are compiled for, and the shared memory that they allocate from these specs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from attention.effects import BACKWARD_EFFECTS, DECODE_EFFECTS, FORWARD_EFFECTS
from attention.kernels.gpu.specs import BackwardSpec, CudaSpec, element_bytes, tile_width
from attention.options import CU_SEQLENS_Q, DMASK
from fused_softmax.runtime.targets import VECTOR_BYTES

WGMMA_ROWS = 64
SWIZZLE_ROWS = 8  # in shared memory, a TMA box starts on a multiple of them
BARRIER_BYTES = 256  # an allowance for a kernel's mbarriers and its scheduler
_WARPGROUP = 128  # threads
_ELEMENT_BYTES = 2  # wgmma's operands have 16 bits
_DOUBLE_BUFFERED = 2  # the stages of a tile that is written in one step while the last step's is read


class SwizzledShape(NamedTuple):
    """An operand of wgmma in shared memory."""

    stages: int
    rows: int
    cols: int
    swizzle: int  # the bytes in a swizzled line

    @property
    def nbytes(self) -> int:
        return self.stages * self.rows * self.cols * _ELEMENT_BYTES


@dataclass(frozen=True)
class HopperSpec(CudaSpec):
    """A persistent, warp-specialised kernel. `threads` counts its consumers alone."""

    stages: int  # of the inner loop's tiles
    resident_stages: int  # of the outer loop's tile. With 2, the next task's tile loads early

    @property
    def block_threads(self) -> int:
        """The consumers, the producer warpgroup, and for an 8-bit cache a warpgroup that widens it."""
        producers = 2 if self.variant.float8 else 1
        return self.threads + producers * _WARPGROUP

    @property
    def loaded_tiles(self) -> dict[str, SwizzledShape]:
        """The tiles that producers load, by the name of the tensor that they come from."""
        tiles = {"q": _swizzled(self.resident_stages, self.queries, self.dim)}
        for name, dim in self.cached_dims.items():
            if self.variant.float8:
                tiles[name] = _swizzled(self.stages, self.keys, self.stored_width(dim))
            else:
                tiles[name] = self._cached_operand(name, self.stages)
        return tiles

    @property
    def computed_tiles(self) -> dict[str, SwizzledShape]:
        """The tiles that the block writes itself: here an 8-bit cache's K and V, widened to q's dtype."""
        if not self.variant.float8:
            return {}
        return {name: self._cached_operand(name, _DOUBLE_BUFFERED) for name in self.cached_dims}

    @property
    def shared_bytes(self) -> int:
        tiles = [*self.loaded_tiles.values(), *self.computed_tiles.values()]
        return BARRIER_BYTES + sum(tile.nbytes for tile in tiles) + self.handover_bytes

    @property
    def handover_bytes(self) -> int:
        """In a wide head, the room for handing over P, and a vector per thread to rescale O."""
        if not self.is_wide:
            return 0
        return self.queries * self.keys * _ELEMENT_BYTES + _WARPGROUP * VECTOR_BYTES

    @property
    def sorts_sequences(self) -> bool:
        """Whether its tasks come from the table that `CudaSchedule` writes."""
        return self.variant.has(CU_SEQLENS_Q) and not self.variant.has(DMASK)

    @property
    def cached_dims(self) -> dict[str, int]:
        """The head dimension of each cache that is loaded. A latent head's V is part of its K."""
        return {"k": self.dim} if self.variant.latent else {"k": self.dim, "v": self.value_dim}

    def _cached_operand(self, name: str, stages: int) -> SwizzledShape:
        """Returns K or V as wgmma reads it. In a wide head, each of two consumers takes half of V."""
        strips = 2 if name == "v" and self.is_wide else 1
        return _swizzled(stages, self.keys, self.cached_dims[name], strips)


class HopperForward(HopperSpec):
    program = "attention.kernels.sm90.forward:forward"
    effects = FORWARD_EFFECTS


class HopperDecode(HopperSpec):
    program = "attention.kernels.sm90.forward:decode"
    effects = DECODE_EFFECTS


class HopperBackward(HopperSpec, BackwardSpec):
    """With 128 keys, each warpgroup has 64 of them. With 64, each has a strip of every product's columns."""

    program = "attention.kernels.sm90.backward:backward"
    effects = BACKWARD_EFFECTS

    @property
    def dq_vector(self) -> int:
        return VECTOR_BYTES // element_bytes("float32")

    @property
    def splits_columns(self) -> bool:
        return self.keys == WGMMA_ROWS

    @property
    def loaded_tiles(self) -> dict[str, SwizzledShape]:
        consumer_rows = 2 * WGMMA_ROWS  # a product with fewer rows is divided by its columns
        dq_strips = consumer_rows // self.queries
        dkv_strips = consumer_rows // self.keys
        return {
            "k": _swizzled(self.resident_stages, self.keys, self.dim, dq_strips),
            "v": _swizzled(1, self.keys, self.value_dim),
            "q": _swizzled(self.stages, self.queries, self.dim, dkv_strips),
            "dout": _swizzled(self.stages, self.queries, self.value_dim, dkv_strips),
        }

    @property
    def computed_tiles(self) -> dict[str, SwizzledShape]:
        """The tiles that the block writes itself: dS, and P if the consumers share it."""
        scores = _swizzled(_DOUBLE_BUFFERED, self.keys, self.queries)
        return {"ds": scores, "p": scores} if self.splits_columns else {"ds": scores}

    @property
    def staged_dq_bytes(self) -> int:
        """The buffer from which TMA adds dQ to its sums. Wide heads leave no room for one."""
        if self.splits_columns:
            return 0
        return element_bytes("float32") * self.queries * self.loaded_tiles["k"].cols

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + self.staged_dq_bytes + self.stages * self.totals_bytes


class PersistentGrid(NamedTuple):
    """The run-time scalars that all of Hopper's kernels have."""

    blocks: int  # each takes tasks from the tile scheduler until none is left
    box_rows: int  # of a TMA box, where keys are paged or gathered


class HopperBackwardScalars(NamedTuple):
    """The run-time scalars that only this back end's backward has."""

    l2_swizzle: int  # how many heads' tiles are scheduled together


def _swizzled(stages: int, rows: int, dim: int, strips: int = 1) -> SwizzledShape:
    """Returns a tile in which each of the warpgroups that take `strips` of the columns gets whole lines."""
    strip = tile_width(math.ceil(dim / strips))
    line = 32 if strip % 64 else 64  # elements: the longest of wgmma's swizzles that divides a strip
    return SwizzledShape(stages, rows, strip * strips, line * _ELEMENT_BYTES)
