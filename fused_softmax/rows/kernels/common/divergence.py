"""KL(teacher || model) of two rows of logits, and its gradients. The model's are the operand `x`.

With each class's distance from its own softmax's shift, log(p_teacher / p_model) is the model's distance
minus the teacher's, plus a constant of the row. `mean_excess` is that difference's mean under the teacher.
"""

import tilelang.language as T

from fused_softmax.blocks.reducers import Element
from fused_softmax.blocks.scores import scaled_exp
from fused_softmax.blocks.states import State
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.kernels.common.softmax import run_online_softmax, score_of
from fused_softmax.rows.kernels.common.softmax_sums import TeacherSoftmax, weighted
from fused_softmax.rows.operations.descriptors import X
from fused_softmax.rows.operations.losses import TEACHER, TOTALS, DivergenceTotals
from fused_softmax.rows.operations.softmax import FACTOR
from fused_softmax.runtime.language.tracing import Expr


def divergence(tile: RowTile) -> None:
    """Writes each row's `DivergenceTotals`."""
    state = TeacherSoftmax(tile)
    run_online_softmax(tile, state)
    teacher = state.finish()
    model = state.model.finish()

    def row_totals(slot: Expr) -> State:
        normaliser = teacher.normaliser[slot]
        has_classes = T.Select(normaliser == 0, normaliser, T.cast(1, tile.accumulator))
        mean_excess = T.bind(state.sums[slot][0] * normaliser)
        return DivergenceTotals(
            loss=weighted(has_classes, mean_excess + T.bind(model.log_sum[slot] - teacher.log_sum[slot])),
            shift=state.model.shift[slot],
            normaliser=weighted(has_classes, model.normaliser[slot]),
            teacher_shift=state.shift[slot],
            teacher_normaliser=normaliser,
            mean_excess=mean_excess,
        )

    tile.store_rows(row_totals)


def model_backward(tile: RowTile) -> None:
    _backward(tile, of_teacher=False)


def teacher_backward(tile: RowTile) -> None:
    _backward(tile, of_teacher=True)


def _backward(tile: RowTile, of_teacher: bool) -> None:
    """Writes the gradient of one set of logits. The operand `factor` is that of each row's divergence."""

    def row_values(slot: Expr) -> State:
        """The totals after the loss, and then the factor."""
        totals = [tile.read(TOTALS, slot, index) for index in range(1, len(DivergenceTotals._fields))]
        return *totals, tile.read(FACTOR, slot)

    def gradient(element: Element) -> Expr:
        *totals, factor = rows[element.slot]
        row = DivergenceTotals(None, *totals)
        model = score_of(tile, element[X.name])
        teacher = score_of(tile, element[TEACHER.name])
        below = T.bind(model.value - row.shift)
        teacher_below = T.bind(teacher.value - row.teacher_shift)
        wanted = scaled_exp(teacher_below, 1.0) * row.teacher_normaliser
        if of_teacher:
            slope = teacher.chain(weighted(wanted, T.bind(teacher_below - below) - row.mean_excess))
        else:
            slope = model.chain(scaled_exp(below, 1.0) * row.normaliser - wanted)
        return weighted(factor, slope)  # a row that the caller drops may be infinite or NaN

    rows = tile.map(row_values)
    for _ in tile.output_pass():
        tile.store(gradient)
