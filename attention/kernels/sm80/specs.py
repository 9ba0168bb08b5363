"""What the mma.sync kernels are compiled for, and the shared memory that they allocate from these specs."""

from dataclasses import dataclass
from typing import NamedTuple

from attention.effects import (
    BACKWARD_EFFECTS,
    DECODE_EFFECTS,
    FORWARD_EFFECTS,
    SPARSE_BACKWARD_EFFECTS,
    TANGENT_EFFECTS,
    WEIGHTS_EFFECTS,
)
from attention.kernels.gpu.specs import BackwardSpec, CudaSpec, element_bytes, stored_width, tile_width
from attention.kernels.specs import Goal, KeyScoresSpec
from attention.options import HVP_TOTALS
from fused_softmax.runtime.targets import VECTOR_BYTES

_MAX_Q_REGISTERS = 32  # that a thread can spare for Q
_INDEX_BYTES = 4
_THREADS_PER_ROW = 2  # where each warp has 16 whole rows
_MMA_COLUMNS = 8  # one instruction's n


class TileShape(NamedTuple):
    """The arguments of a `SharedTile`."""

    rows: int
    cols: int
    dtype: str
    stages: int = 1

    @property
    def nbytes(self) -> int:
        """The tile's size. Against bank conflicts, float32 pads each row where 16 bits swizzle."""
        padding = VECTOR_BYTES if self.dtype == "float32" else 0
        return self.stages * self.rows * (self.cols * element_bytes(self.dtype) + padding)


class StreamingTiles(NamedTuple):
    """The shared memory of the forward and decode kernels."""

    q: TileShape
    k: TileShape  # as the cache stores it
    v: TileShape | None  # latent heads have none: their V is part of K
    next_k: TileShape | None  # a latent head's, which loads while `k` is used as V
    widened_k: TileShape | None  # an 8-bit cache's, in q's dtype
    widened_v: TileShape | None
    s: TileShape | None  # through which the warps of a wide head exchange their strips


class BackwardTiles(NamedTuple):
    """A backward kernel's shared memory, but for its totals."""

    q: TileShape
    dout: TileShape
    k: TileShape
    v: TileShape | None  # None if it stays in registers, or is part of K
    p: TileShape
    ds: TileShape


class StreamingSpec(CudaSpec):
    """The forward or the decode kernel, whose K and V stream past a tile of queries."""

    @property
    def has_tall_warps(self) -> bool:
        """Whether a warp has 32 rows and not 16. It then has hardly a register to spare."""
        return self.queries == self.threads

    @property
    def holds_q(self) -> bool:
        """Whether Q is read into registers once, and not from shared memory in every step."""
        registers = self.queries * tile_width(self.dim) // 2 // self.threads
        return (
            self.variant.has_bare_scores and self.variant.dtype != "float32" and registers <= _MAX_Q_REGISTERS
        )

    @property
    def tiles(self) -> StreamingTiles:
        is_latent = self.variant.latent
        widens = bool(self.variant.float8)
        k = _heads(self, self.keys, self.stored_width(self.dim))
        return StreamingTiles(
            q=_heads(self, self.queries, self.dim),
            k=k,
            v=None if is_latent else _heads(self, self.keys, self.stored_width(self.value_dim)),
            next_k=k if is_latent and not widens else None,
            widened_k=_heads(self, self.keys, self.dim) if widens else None,
            widened_v=_heads(self, self.keys, self.value_dim) if widens and not is_latent else None,
            s=TileShape(self.queries, self.keys, "float32") if self.is_wide else None,
        )

    @property
    def shared_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles if tile)


class MmaForward(StreamingSpec):
    program = "attention.kernels.sm80.forward:forward"
    effects = FORWARD_EFFECTS


class MmaDecode(StreamingSpec):
    program = "attention.kernels.sm80.decode:decode"
    effects = DECODE_EFFECTS


@dataclass(frozen=True)
class MmaBackward(BackwardSpec):
    program = "attention.kernels.sm80.backward:backward"
    effects = BACKWARD_EFFECTS

    holds_v: bool  # V stays in registers, and takes no shared memory
    stages: int  # of Q and dO
    has_vector_atomics: bool  # as GPUs from sm_90 on have

    @property
    def dq_vector(self) -> int:
        return VECTOR_BYTES // element_bytes("float32") if self.has_vector_atomics else 1

    @property
    def tiles(self) -> BackwardTiles:
        scores = TileShape(self.keys, self.queries, self.variant.dtype)
        return BackwardTiles(
            q=_heads(self, self.queries, self.dim, self.stages),
            dout=_heads(self, self.queries, self.value_dim, self.stages),
            k=_heads(self, self.keys, self.dim),
            v=None if self.holds_v else _heads(self, self.keys, self.value_dim),
            p=scores,
            ds=scores,
        )

    @property
    def shared_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles if tile) + self.stages * self.totals_bytes


class MmaSparseBackward(CudaSpec):
    """Its tile's `queries` are heads of one query."""

    program = "attention.kernels.sm80.sparse_backward:backward"
    effects = SPARSE_BACKWARD_EFFECTS

    @property
    def tiles(self) -> BackwardTiles:
        scores = TileShape(self.queries, self.keys, self.variant.dtype)
        return BackwardTiles(
            q=_heads(self, self.queries, self.dim),
            dout=_heads(self, self.queries, self.value_dim),
            k=_heads(self, self.keys, self.dim),
            v=None if self.variant.latent else _heads(self, self.keys, self.value_dim),
            p=scores,
            ds=scores,
        )

    @property
    def shared_bytes(self) -> int:
        totals = 3 * self.queries * element_bytes("float32")  # the shift, the normaliser and delta
        targets = self.keys * _INDEX_BYTES
        return sum(tile.nbytes for tile in self.tiles if tile) + totals + targets


class WeightsTiles(NamedTuple):
    """The shared memory of the weights kernel."""

    q: TileShape
    k: TileShape
    p: TileShape  # on its way to the weights. A sum over the warps takes less


@dataclass(frozen=True)
class MmaWeights(CudaSpec):
    program = "attention.kernels.sm80.weights:weights"
    effects = WEIGHTS_EFFECTS

    goal: Goal

    @property
    def tiles(self) -> WeightsTiles:
        return WeightsTiles(
            q=_heads(self, self.queries, self.dim),
            k=_heads(self, self.keys, self.dim),
            p=TileShape(self.queries, self.keys, self.variant.dtype),
        )

    @property
    def shared_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)


class JvpTiles(NamedTuple):
    """The JVP's shared memory. Each tile has a twin for its tangent."""

    q: TileShape
    k: TileShape
    v: TileShape
    s: TileShape | None  # through which warps that share rows exchange their strips


class MmaJvp(CudaSpec):
    program = "attention.kernels.sm80.jvp:jvp"
    effects = TANGENT_EFFECTS

    @property
    def tiles(self) -> JvpTiles:
        shares_rows = self.threads > _THREADS_PER_ROW * self.queries
        return JvpTiles(
            q=_heads(self, self.queries, self.dim),
            k=_heads(self, self.keys, self.dim),
            v=_heads(self, self.keys, self.value_dim),
            s=TileShape(self.queries, self.keys, "float32") if shares_rows else None,
        )

    @property
    def shared_bytes(self) -> int:
        return 2 * sum(tile.nbytes for tile in self.tiles if tile)


class HvpTiles(NamedTuple):
    """The HVP's shared memory, but for its totals. All but the last two have a twin for their tangent."""

    q: TileShape
    k: TileShape
    v: TileShape
    ds: TileShape
    dout: TileShape
    p_tangent: TileShape


class MmaHvp(CudaSpec):
    program = "attention.kernels.sm80.hvp:hvp"
    effects = TANGENT_EFFECTS

    @property
    def tiles(self) -> HvpTiles:
        scores = TileShape(self.queries, self.keys, self.variant.dtype)
        return HvpTiles(
            q=_heads(self, self.queries, self.dim),
            k=_heads(self, self.keys, self.dim),
            v=_heads(self, self.keys, self.value_dim),
            ds=scores,
            dout=_heads(self, self.queries, self.value_dim),
            p_tangent=scores,
        )

    @property
    def shared_bytes(self) -> int:
        tiles = self.tiles
        twins = tiles.q, tiles.k, tiles.v, tiles.ds
        totals = len(HVP_TOTALS) * self.queries * element_bytes("float32")
        return sum(tile.nbytes for tile in (*tiles, *twins)) + totals + self.keys * _INDEX_BYTES


class MmaBackwardScalars(NamedTuple):
    """The run-time scalars that only this back end's backward has."""

    has_all_keys: bool  # the LSE is over these keys alone, so float32 may recompute delta from them


class KeyScoresTiles(NamedTuple):
    """The shared memory of the kernel for an indexer's scores."""

    q: TileShape
    k: TileShape  # as the cache stores it
    widened_k: TileShape | None  # an 8-bit cache's, in q's dtype


@dataclass(frozen=True)
class MmaKeyScores(KeyScoresSpec):
    """Its tile of products is `keys` by `columns`, and a column is one head of one query."""

    program = "attention.kernels.sm80.key_scores:key_scores"

    columns: int
    threads: int
    heads: int
    dim: int

    @property
    def tile_heads(self) -> int:
        """The columns that a query has in a tile: a power of two, and whole instructions."""
        return min(max(1 << (self.heads - 1).bit_length(), _MMA_COLUMNS), self.columns)

    @property
    def tile_queries(self) -> int:
        return self.columns // self.tile_heads

    @property
    def steps_per_tile(self) -> int:
        """The steps that cover all heads of a tile's queries."""
        return -(-self.heads // self.tile_heads)

    @property
    def holds_k(self) -> bool:
        """Whether K is read into registers once, and not from shared memory in every step."""
        return self.variant.dtype != "float32"

    @property
    def stored_dim(self) -> int:
        return stored_width(self.variant, self.dim)

    @property
    def tiles(self) -> KeyScoresTiles:
        dtype = self.variant.dtype
        k = TileShape(self.keys, tile_width(self.dim), dtype)
        return KeyScoresTiles(
            q=TileShape(self.columns, tile_width(self.dim), dtype, stages=2),
            k=k._replace(cols=tile_width(self.stored_dim)),
            widened_k=k if self.variant.float8 else None,
        )

    @property
    def shared_bytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles if tile)


class KeySumsScalars(NamedTuple):
    """The run-time scalars of a kernel that adds to the sums of key_sums.py."""

    copies: int  # of the sums of dK and dV


def _heads(spec: CudaSpec, rows: int, dim: int, stages: int = 1) -> TileShape:
    """Returns the tile for so many rows of one head."""
    return TileShape(rows, tile_width(dim), spec.variant.dtype, stages)
