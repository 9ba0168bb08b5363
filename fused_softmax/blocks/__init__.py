"""The pieces that every kernel here is made of, for use in TileLang kernels of your own.

docs/blocks.md is a tutorial. A class's docstring lists its public members, and the others are internal.
"""

import fused_softmax.runtime.compiling.tilelang_setup  # noqa: F401 (it must be the first to import TileLang)
from fused_softmax.blocks.conditional_softmax import ConditionalSoftmax
from fused_softmax.blocks.fragment import Fragment
from fused_softmax.blocks.lanes import Lanes, Scope
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.masks import Band, BooleanTile, Bounds, Mask, Predicate, Span
from fused_softmax.blocks.mma import MmaFragment, gemm
from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.picks import Pick
from fused_softmax.blocks.shared_tile import SharedTile, wait_loads
from fused_softmax.blocks.tile import Tile
from fused_softmax.runtime.language.kernel import kernel
from fused_softmax.runtime.language.tracing import rolled, settled, when

__all__ = [
    "Band",
    "BooleanTile",
    "Bounds",
    "ConditionalSoftmax",
    "Fragment",
    "FragmentLayout",
    "Lanes",
    "Mask",
    "MmaFragment",
    "OnlineSoftmax",
    "Pick",
    "Predicate",
    "Scope",
    "SharedTile",
    "Span",
    "Tile",
    "gemm",
    "kernel",
    "rolled",
    "settled",
    "wait_loads",
    "when",
]
