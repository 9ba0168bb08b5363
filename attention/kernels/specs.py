"""What an attention kernel is compiled for. Lengths, strides, windows and scales are run-time values."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from attention.kernels.variant import Variant
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import VECTOR_BYTES

GPU_VECTOR = 8  # 16-bit elements in a load
WGMMA_ROWS = 64
SWIZZLE_ROWS = 8  # in shared memory, a TMA box starts on a multiple of them
TileShape = tuple[int, int, int]  # for wgmma: the rows, the width, and the elements in a swizzled line
_BARRIER_BYTES = 256  # for a Hopper kernel's mbarriers and its scheduler
WIDEST_STRIP = 256  # of a head's columns, that one warp can accumulate
_HELD_WORDS = 32  # registers that a thread can spare for Q


class Scheduled(NamedTuple):
    """A row of a packed batch's `schedule`. The rows are sorted, with the longest sequence first.

    One more row follows: the tile scheduler's counter, and the number of all tasks.
    """

    sequence: Any
    tasks_before: Any  # of one head; in decode, of all
    splits: Any = 1  # this and the rest are for decode
    first_part: Any = 0  # the first of the sequence's rows in the splits' results
    heads: Any = 1  # the KV heads of a task
    first_query: Any = 0
    queries: Any = 0


@dataclass(frozen=True)
class CpuSpec(Spec):
    variant: Variant
    instructions: str  # of the matmuls: see `Packer`
    queries: int
    keys: int  # the most in a step

    most_tiles: ClassVar[int] = 16  # of queries, in a task
    panel_words: ClassVar[int] = 128 * 576  # a block mask's tile of the widest keys


class CpuForward(CpuSpec):
    program = "attention.kernels.cpu.forward:forward"


class CpuBackward(CpuSpec):
    program = "attention.kernels.cpu.backward:backward"


class CpuDecode(CpuSpec):
    program = "attention.kernels.cpu.decode:decode"


@dataclass(frozen=True)
class CudaSpec(Spec):
    variant: Variant
    dim: int
    value_dim: int
    queries: int
    keys: int
    threads: int

    @property
    def is_wide(self) -> bool:
        """Whether several warps share each row of O, with a strip of its columns each."""
        return max(self.dim, self.value_dim) > WIDEST_STRIP

    def stored_width(self, dim: int) -> int:
        """A kernel sees an 8-bit head as fewer elements of q's dtype, and loads it like any other."""
        return dim // element_bytes(self.variant.dtype) if self.variant.float8 else dim


class StreamingSpec(CudaSpec):
    """Of the mma.sync forward and decode, whose K and V stream past a tile of queries."""

    @property
    def has_tall_warps(self) -> bool:
        """Whether a warp has 32 rows and not 16. It then has hardly a register to spare."""
        return self.queries == self.threads

    @property
    def holds_q(self) -> bool:
        """Whether Q is read into registers once, and not from shared memory in every step."""
        words = self.queries * tile_width(self.dim) // 2 // self.threads
        return self.variant.has_bare_scores and self.variant.dtype != "float32" and words <= _HELD_WORDS

    @property
    def shared_bytes(self) -> int:
        """What sm80/forward.py and streams.py allocate."""
        dtype, variant = self.variant.dtype, self.variant
        if variant.latent:  # one K loads while the other is used, or is widened
            widths = [self.dim] if variant.float8 else [self.dim, self.dim]
        else:
            widths = [self.dim, self.value_dim]
        if variant.float8:
            widths += [self.stored_width(width) for width in widths]
        q = _tile_bytes(self.queries, tile_width(self.dim), dtype)
        keys = sum(_tile_bytes(self.keys, tile_width(width), dtype) for width in widths)
        return q + keys + (_tile_bytes(self.queries, self.keys, "float32") if self.is_wide else 0)


class CudaForward(StreamingSpec):
    program = "attention.kernels.sm80.forward:forward"


class CudaDecode(StreamingSpec):
    program = "attention.kernels.sm80.decode:decode"


class BackwardSpec(CudaSpec):
    """What the backward kernels of all GPUs have in common: the workspace of gpu/workspace.py."""

    @property
    def totals(self) -> tuple[str, ...]:
        """What a step reads of each query. With an `offset`, a probability is one FMA and an exponential.

        float32 may recompute rowsum(O * dO), and then needs the rest of delta.
        """
        if self.variant.dtype == "float32":
            return "shift", "normaliser", "delta", "given_delta"
        return ("shift", "normaliser", "delta") if self.variant.grad_needs_scores else ("offset", "delta")

    @property
    def totals_bytes(self) -> int:
        return 4 * self.queries * len(self.totals)


@dataclass(frozen=True)
class CudaBackward(BackwardSpec):
    program = "attention.kernels.sm80.backward:backward"

    holds_v: bool  # V stays in registers, and takes no shared memory
    stages: int  # of Q and dO
    dq_vector: int  # the floats in one atomic addition

    @property
    def shared_bytes(self) -> int:
        """What sm80/backward.py allocates."""
        dtype, width, value_width = self.variant.dtype, tile_width(self.dim), tile_width(self.value_dim)
        k, q = (_tile_bytes(rows, width, dtype) for rows in (self.keys, self.queries))
        v, dout = (_tile_bytes(rows, value_width, dtype) for rows in (self.keys, self.queries))
        scores = 2 * _tile_bytes(self.keys, self.queries, dtype)
        return k + (0 if self.holds_v else v) + scores + self.stages * (q + dout + self.totals_bytes)


@dataclass(frozen=True)
class HopperSpec(CudaSpec):
    """`threads` counts the consumers. The producer warpgroup comes on top, and one that widens 8-bit keys."""

    stages: int = 2  # of the inner loop's tiles
    resident_stages: int = 1  # of the outer loop's tile. With 2, the next task's tile loads early

    @property
    def block_threads(self) -> int:
        return self.threads + 128 * (1 + bool(self.variant.float8))

    @property
    def tiles(self) -> dict[str, tuple[int, TileShape]]:
        """The stages and the shape of each operand in shared memory."""
        dims = {"k": self.dim} | ({} if self.variant.latent else {"v": self.value_dim})
        tiles = {"q": (self.resident_stages, _swizzled(self.queries, self.dim))}
        for name, dim in dims.items():
            operand = _swizzled(self.keys, dim, 2 if name == "v" and self.is_wide else 1)
            if self.variant.float8:
                tiles[name] = self.stages, _swizzled(self.keys, self.stored_width(dim))
                tiles[f"widened_{name}"] = 2, operand
            else:
                tiles[name] = self.stages, operand
        return tiles

    @property
    def shared_bytes(self) -> int:
        return _BARRIER_BYTES + sum(2 * n * rows * width for n, (rows, width, _) in self.tiles.values())

    @property
    def sorts_sequences(self) -> bool:
        """Whether its tasks come from the table that `CudaSchedule` writes."""
        return self.variant.has("cu_seqlens_q") and not self.variant.has("dmask")


class HopperForward(HopperSpec):
    program = "attention.kernels.sm90.forward:forward"


class HopperDecode(HopperSpec):
    program = "attention.kernels.sm90.forward:decode"


class HopperBackward(HopperSpec, BackwardSpec):
    """With 128 keys, each warpgroup has 64 of them. With 64, each has a strip of every product's columns."""

    program = "attention.kernels.sm90.backward:backward"
    dq_vector: ClassVar[int] = 4

    @property
    def splits_columns(self) -> bool:
        return self.keys == WGMMA_ROWS

    @property
    def tiles(self) -> dict[str, tuple[int, TileShape]]:
        strips, scores = 2 * WGMMA_ROWS // self.keys, _swizzled(self.keys, self.queries)
        return {
            "k": (self.resident_stages, _swizzled(self.keys, self.dim, 2 * WGMMA_ROWS // self.queries)),
            "v": (1, _swizzled(self.keys, self.value_dim)),
            "q": (self.stages, _swizzled(self.queries, self.dim, strips)),
            "dout": (self.stages, _swizzled(self.queries, self.value_dim, strips)),
            "ds": (2, scores),
            **({"p": (2, scores)} if self.splits_columns else {}),
        }

    @property
    def staged_dq_bytes(self) -> int:
        """Wide heads leave no room to stage dq."""
        return 0 if self.splits_columns else 4 * self.queries * self.tiles["k"][1][1]

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + self.staged_dq_bytes + self.stages * self.totals_bytes


@dataclass(frozen=True)
class CudaSchedule(Spec):
    program = "attention.kernels.gpu.schedule:schedule"

    lengths: Variant  # with only the tensors that say how long a sequence is
    scheduled: str  # "forward", "decode" or "backward"


@dataclass(frozen=True)
class WorkspaceSpec(Spec):
    """The preprocess or the postprocess of a `BackwardSpec`, over its tiles of `queries`."""

    dtype: str
    dim: int
    queries: int
    lengths: tuple[str, ...]  # those of cu_seqlens_q and seqused_q that are given


@dataclass(frozen=True)
class Preprocess(WorkspaceSpec):
    program = "attention.kernels.gpu.workspace:preprocess"

    value_dim: int
    totals: tuple[str, ...]


@dataclass(frozen=True)
class Postprocess(WorkspaceSpec):
    program = "attention.kernels.gpu.workspace:postprocess"

    vector: int  # the backward's `dq_vector`


@dataclass(frozen=True)
class CudaFinishPacked(Spec):
    program = "attention.kernels.gpu.finish_packed:finish_packed"

    is_gradient: bool  # it depends on the boundaries of both q and k. Otherwise it is O, and has an LSE


@dataclass(frozen=True)
class MergeSpec(Spec):
    dtype: str
    out_dtype: str
    packed: bool = False  # a `schedule` says where each sequence's parts are


class CpuMerge(MergeSpec):
    program = "attention.kernels.cpu.merge:merge"


class CudaMerge(MergeSpec):
    program = "attention.kernels.gpu.merge:merge"


@dataclass(frozen=True)
class AppendSpec(Spec):
    variant: Variant
    interleaved: bool
    quantises: bool = False  # the cache has 8 bits, and the new tokens more


class CpuAppend(AppendSpec):
    program = "attention.kernels.cpu.append:append"


class CudaAppend(AppendSpec):
    program = "attention.kernels.gpu.append:append"


def tile_width(dim: int) -> int:
    """A head's width in a GPU tile. Loads fill the excess with zeros."""
    return -(-dim // 32) * 32


def element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def _tile_bytes(rows: int, cols: int, dtype: str) -> int:
    """Of a `SharedTile`, whose rows are padded in float32."""
    return rows * (4 * cols + VECTOR_BYTES if dtype == "float32" else 2 * cols)


def _swizzled(rows: int, dim: int, strips: int = 1) -> TileShape:
    """Each of the warpgroups that take `strips` of the columns gets whole lines."""
    strip = tile_width(-(-dim // strips))
    return rows, strip * strips, 32 if strip % 64 else 64
