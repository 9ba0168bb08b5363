"""The pieces that every kernel here is made of, for use in TileLang kernels of your own.

See docs/blocks.md.
"""

from fused_softmax.blocks.fragment import Fragment, MmaFragment
from fused_softmax.blocks.lanes import Lanes, Scope
from fused_softmax.blocks.layout import FragmentLayout
from fused_softmax.blocks.masks import Band, BooleanTile, Bounds, Mask, Predicate, Span
from fused_softmax.blocks.online_softmax import OnlineSoftmax
from fused_softmax.blocks.tile import Tile

__all__ = [
    "Band",
    "BooleanTile",
    "Bounds",
    "Fragment",
    "FragmentLayout",
    "Lanes",
    "Mask",
    "MmaFragment",
    "OnlineSoftmax",
    "Predicate",
    "Scope",
    "Span",
    "Tile",
]
