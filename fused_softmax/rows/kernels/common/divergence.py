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
from fused_softmax.rows.specs import ROW_TOTALS
from fused_softmax.runtime.language.tracing import Expr


def forward(tile: RowTile) -> None:
    state = TeacherSoftmax(tile)
    run_online_softmax(tile, state)
    teacher, model = state.finish(), state.model.finish()

    def row_totals(slot: Expr) -> State:
        normaliser = teacher.normaliser[slot]
        has_classes = T.Select(normaliser == 0, normaliser, T.cast(1, tile.accumulator))
        mean_excess = T.bind(state.sums[slot][0] * normaliser)
        divergence = weighted(has_classes, mean_excess + T.bind(model.log_sum[slot] - teacher.log_sum[slot]))
        of_model = state.model.shift[slot], weighted(has_classes, model.normaliser[slot])
        return divergence, *of_model, state.shift[slot], normaliser, mean_excess

    tile.store_rows("totals", row_totals)


def backward(tile: RowTile) -> None:
    """The gradient of either set of logits. The operand `factor` is that of each row's divergence."""

    def saved(slot: Expr) -> State:
        columns = range(1, len(ROW_TOTALS["kl_divergence"]))
        return *(tile.read("totals", slot, column) for column in columns), tile.read("factor", slot)

    def gradient(element: Element) -> Expr:
        shift, normaliser, teacher_shift, teacher_normaliser, mean_excess, factor = rows[element.slot]
        model, teacher = (score_of(tile, element[name]) for name in ("x", "teacher"))
        below, teacher_below = T.bind(model.value - shift), T.bind(teacher.value - teacher_shift)
        wanted = scaled_exp(teacher_below, 1.0) * teacher_normaliser
        if tile.task.op == "kl_teacher_backward":
            slope = teacher.chain(weighted(wanted, T.bind(teacher_below - below) - mean_excess))
        else:
            slope = model.chain(scaled_exp(below, 1.0) * normaliser - wanted)
        return weighted(factor, slope)  # a row that the caller drops may be infinite or NaN

    rows = tile.map(saved)
    for _ in tile.output_pass():
        tile.store(gradient)
