"""The float32 sums of dK and dV, for the kernels whose outer loop is over queries."""

from collections.abc import Sequence

import tilelang.language as T

from attention.kernels.common.sequences import RowSet
from attention.kernels.common.signature import Parameters, integers
from attention.kernels.gpu.key_steps import KeySteps
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaSpec
from attention.kernels.sm80.operands import accumulator, gemm_for
from attention.kernels.sm80.specs import KeySumsScalars
from fused_softmax.blocks import SharedTile
from fused_softmax.blocks.lanes import opaque_thread
from fused_softmax.blocks.scalars import remainder
from fused_softmax.runtime.language.tracing import Buffer, Expr, settled, when

_STRIP = 256  # of the columns of dK or dV. Beside dQ, there are registers for no more


def key_sums_parameters(spec: CudaSpec) -> Parameters:
    """The results of such a kernel: dQ, whose rows a block owns, and the sums."""
    return {
        **ON_GPU.rows("dq", rank=4, dtype=spec.variant.dtype, width=spec.dim),
        # A row for each (copy, slot, key, KV head). Five strides would take registers that dQ needs.
        **ON_GPU.rows("dk_sums", rank=2, dtype="float32", width=spec.dim),
        **ON_GPU.rows("dv_sums", rank=2, dtype="float32", width=spec.value_dim),
        **integers(*KeySumsScalars._fields),
    }


class KeySums:
    """Adds products to the rows of each step's keys, by atomics, in the copy of a worker's `split`."""

    def __init__(self, spec: CudaSpec, steps: KeySteps, split: Expr) -> None:
        self._spec = spec
        self._steps = steps
        self._args = steps.tile.scoring.args
        self._copy = remainder(split, self._args.copies)
        self._targets = T.alloc_shared((spec.keys,), "int32")  # the rows of a step's keys in the sums

    def find_targets(self, step: Expr) -> None:
        """Looks up a step's rows. A barrier must follow before `add`."""
        key = opaque_thread()
        with when(key < self._spec.keys):
            slots, rows, heads, _ = self._args.k.shape
            slot, row, head = self._steps.rows(step).index(key)
            T.buffer_store(self._targets, ((self._copy * slots + slot) * rows + row) * heads + head, [key])

    def add(
        self, sums: Buffer, step: Expr, terms: Sequence[tuple[SharedTile, SharedTile]], scale: Expr = None
    ) -> None:
        """Adds `weights^T heads` for each of the `terms`, which are (weights, heads)."""
        rows = RowSet(lambda key: (settled(self._targets[key]),), self._steps.rows(step).count)
        target = rows.of(sums, vector=2)
        width = terms[0][1].extent[1]
        for first in range(0, width, _STRIP):
            columns = min(width - first, _STRIP)
            product = accumulator(self._spec, self._spec.keys, columns)
            for number, (weights, heads) in enumerate(terms):
                strip = heads.narrowed(columns, first)
                gemm_for(self._spec)(product, weights, strip, transpose_a=True, clear=number == 0)
            if scale is not None:
                product.scale_rows(product.row_values(scale))
            product.atomic_add(target.from_column(first))
