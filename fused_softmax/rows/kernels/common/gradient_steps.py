"""The elementwise kernels with which the linear losses sum and scale their gradients, in place."""

from collections.abc import Sequence

import tilelang.language as T

from fused_softmax.blocks.reducers import Element
from fused_softmax.blocks.states import State
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax_sums import weighted
from fused_softmax.rows.operations.descriptors import OUT, X
from fused_softmax.rows.operations.gradient_steps import ADDEND, REMAINDER
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.runtime.language.storage import rounded


def compensated_add(tile: RowTile) -> None:
    def results(element: Element, names: Sequence[str]) -> State:
        total = T.bind(element[X.name] + element[ADDEND.name])
        kept = T.bind(rounded(total, str(tile.args.out.dtype)))
        by_name = {OUT.name: kept, REMAINDER.name: total - kept}
        return tuple(by_name[name] for name in names)

    for _ in tile.output_pass():
        tile.store_all(results)


def scale_rows(tile: RowTile) -> None:
    factors = tile.map(lambda slot: (tile.read(FACTOR, slot),))
    for _ in tile.output_pass():
        tile.store(lambda element: weighted(factors[element.slot][0], element[X.name]))
