"""Stores an accumulator's rows to global memory."""

from attention.kernels.common.sequences import RowSet
from fused_softmax.blocks import Fragment
from fused_softmax.blocks.packed_fragment import STORED_COLUMNS, PackedFragment
from fused_softmax.runtime.language.tracing import Buffer


def store_rows(fragment: Fragment, tensor: Buffer, rows: RowSet) -> None:
    """Stores a fragment to `rows` of a tensor, in whole 32-byte sectors where the warp's columns allow it."""
    dtype = str(tensor.dtype)
    if dtype == "float32" or fragment.layout.cols % STORED_COLUMNS:
        fragment.store(rows.of(tensor, vector=2))
    else:
        PackedFragment(fragment, dtype).store(rows.of(tensor))
