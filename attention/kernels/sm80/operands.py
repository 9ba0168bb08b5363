"""What the mma.sync kernels do one way in 16 bits and another in float32: products and their operands."""

from collections.abc import Callable
from functools import partial

from attention.kernels.gpu.specs import CudaSpec
from attention.kernels.sm80.specs import MmaKeyScores, TileShape
from fused_softmax.blocks import Fragment, FragmentLayout, MmaFragment, SharedTile, Tile, float32_mma, gemm
from fused_softmax.blocks.packed_fragment import PackedFragment

# Some tiles are live for only part of a step, and TileLang would reuse their memory with no barrier.
OWN_MEMORY = {"tl.disable_shared_memory_reuse": True}


def allocate(shape: TileShape) -> SharedTile:
    """Returns a new tile in shared memory, as the spec describes it."""
    return SharedTile(shape.rows, shape.cols, shape.dtype, stages=shape.stages)


def gemm_for(spec: CudaSpec | MmaKeyScores, mirrored: bool = False) -> Callable[..., None]:
    """Returns the matrix product. `mirrored` gives K Q^T the bits of Q K^T, which 16 bits have anyway."""
    return partial(float32_mma.gemm, mirrored=mirrored) if spec.variant.dtype == "float32" else gemm


def accumulator(spec: CudaSpec, rows: int, cols: int) -> MmaFragment:
    """A backward's result. A float32 product splits A for each of a warp's rows, so it can have only 16."""
    if spec.variant.dtype == "float32":
        return MmaFragment(rows, cols)
    return MmaFragment.squarest(rows, cols)


def as_operand(fragment: Fragment, dtype: str) -> Fragment | PackedFragment:
    """A result as the next product's left operand."""
    return fragment if dtype == "float32" else PackedFragment(fragment, dtype)


def held_in_registers(tile: Tile, width: int, result: Fragment) -> PackedFragment:
    """A 16-bit tile as the left operand of every step's product into `result`."""
    dtype = str(tile.buffer.dtype)
    fragment = Fragment(FragmentLayout.tensor_core(result.shape[0], width, result.layout.lanes), dtype)
    fragment.load(tile)
    return PackedFragment(fragment, dtype)


def share(fragment: Fragment, tile: SharedTile) -> None:
    """Stores a result to shared memory, as the operand of another product."""
    dtype = str(tile.buffer.dtype)
    if dtype == "float32":
        fragment.store(tile)
    else:
        PackedFragment(fragment, dtype).store(tile)
