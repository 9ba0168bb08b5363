"""Shares among a warp's lanes the steps of a `score_mod` that depend only on query - key, as T5's buckets do.

A thread holds whole rows and columns of S, so the compiler already computes what depends on one query or one
key once for each. But few of its scores lie on one diagonal. So each lane evaluates one diagonal of a
*window* of 32, and a score gets its values by a shuffle. One register of all the lanes lies on 14 adjacent
diagonals. Windows overlap by 13, so that those are always in one, whose number is known when compiling.
"""

from collections.abc import Callable
from dataclasses import replace

import tilelang.language as T

from attention.kernels.common.hoisting import StageArrays, StagedMod
from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import ScoreIndex, Scoring
from attention.mods.stages import Stage
from fused_softmax.blocks import Fragment, Span
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.runtime.language.tracing import Expr, settled

_MIN_STEPS = 10  # fewer cost about as much as the shuffles, which have half the integer units' throughput


def score(tile: QueryTile, s: Fragment, keys: Span, step: Expr) -> None:
    """`QueryTile.score`, for the forward and the decode kernels."""
    if not (tile.is_run and _costly_mod(tile.scoring)):
        tile.score(s, keys, step)
        return
    with s.each_chunk() as (count, first_column):

        def place(register: Expr) -> ScoreIndex:
            row, column = s.position(register)
            return tile.score_index(row, keys.start + first_column + column)

        scoring_of = sharing_diagonals(tile.scoring, s, count, place(0), is_transposed=False)
        with T.unroll(count) as register:
            s[register] = scoring_of(register).score(s[register], place(register))
    tile.mask(s, keys, step)


def sharing_diagonals(
    scoring: Scoring, s: Fragment, registers: int, first: ScoreIndex, *, is_transposed: bool
) -> Callable[[Expr], Scoring]:
    """Evaluates the diagonals of the first `registers` of `s`, of which the thread's first is at `first`.

    Returns the function that gives a register its `Scoring`. The whole warp must call both together.
    """
    mod = _costly_mod(scoring)
    if mod is None:
        return lambda _: scoring
    # A diagonal's number is row - column. That is a lane's part plus a register's, each counted from 0.
    layout = s.layout
    lanes_rows, lanes_columns = layout.position(WARP - 1, 0)
    last_row, last_column = layout.position(0, registers - 1)
    own_row, own_column = layout.position(lane(), 0)
    of_lane = own_row - own_column + lanes_columns
    pitch = WARP - lanes_rows - lanes_columns
    windows = (last_row + last_column) // pitch + 1

    with T.unroll(windows) as window:
        rows_down = window * pitch + lane() - of_lane - last_column
        at = first.moved(0, rows_down) if is_transposed else first.moved(rows_down, 0)
        arrays = StageArrays(mod, Stage.DIAGONAL, mod.evaluate(Stage.DIAGONAL, at), window, windows)

    def scoring_of(register: Expr) -> Scoring:
        row, column = layout.position(0, register)
        of_register = row - column + last_column
        source = of_register % pitch + of_lane
        hoisted = arrays.read(lambda array: settled(T.shfl_sync(array[of_register // pitch], source)))
        return replace(scoring, hoisted_score_mod=lambda _: hoisted)

    return scoring_of


def _costly_mod(scoring: Scoring) -> StagedMod | None:
    """The `score_mod`, if it has enough steps per diagonal to gain by sharing them."""
    variant = scoring.variant
    if not variant.score_mod:
        return None
    mod = StagedMod(scoring, variant.score_mod, variant.learned)
    return mod if len(mod.numbers(Stage.DIAGONAL)) >= _MIN_STEPS else None
