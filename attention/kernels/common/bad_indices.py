"""Finds on a GPU the bad lengths, slots and pages that the CPU refuses in plan/indices.py.

Raising an error would cost a sync, so such a sequence's results become NaN. The checks run once in each
task, after its main loop, which only clamps the indices. A whole warp calls each function here.
"""

from collections.abc import Callable

import tilelang.language as T

from attention.kernels.common.query_tiles import QueryTile
from attention.kernels.common.scoring import Scoring
from attention.kernels.common.sequences import Pages
from attention.options import ATTN_MASK, CU_SEQLENS_K_NEW, CU_SEQLENS_Q
from fused_softmax.blocks import OnlineSoftmax, Span
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, tiles_in
from fused_softmax.runtime.language.tracing import Buffer, Expr, assign, settled, variable, when


def poison_if_bad(tile: QueryTile, state: OnlineSoftmax) -> None:
    """Adds a NaN to each row's softmax if the sequence has a bad index. Call it before `tile.finish`.

    From the sum, the NaN reaches O, the LSE, the merge of the splits and the gradients.
    """
    is_valid = has_valid_indices(tile.scoring, tile.split, tile.splits)
    if is_valid is not True:
        with when(T.Not(is_valid)):
            state.poison()


def has_valid_indices(scoring: Scoring, split: Expr = 0, splits: Expr = 1) -> Expr:
    """Whether a sequence's lengths and slot are in range, and the share of its pages that `split` checks."""
    conditions = [scoring.queries.is_valid, scoring.keys.is_valid, _fits_attn_mask(scoring)]
    if scoring.keys.pages is not None and scoring.keys.chosen is None:  # a key list has checked its own
        conditions.append(T.Not(_has_bad_page(scoring, scoring.keys.pages, split, splits)))
    if scoring.variant.has(CU_SEQLENS_K_NEW):  # the append's search may then have missed any token
        conditions.append(T.Not(boundaries_fall(scoring.args.cu_seqlens_k_new)))
    return all_of(*conditions)


def boundaries_fall(cu_seqlens: Buffer, share: Expr = 0, shares: Expr = 1) -> Expr:
    """Whether a sequence ends before it starts, in one of so many equal shares of the batch."""
    batch = Span(0, cu_seqlens.shape[0] - 1)
    return _holds_for_any(lambda number: cu_seqlens[number] > cu_seqlens[number + 1], batch, share, shares)


def _fits_attn_mask(scoring: Scoring) -> Expr:
    """A packed batch's mask is sized by max_seqlen, which a sequence may exceed."""
    if not (scoring.variant.has(ATTN_MASK) and scoring.variant.has(CU_SEQLENS_Q)):
        return True
    _, _, rows, cols = scoring.args.attn_mask.shape
    return all_of(
        T.Or(rows == 1, scoring.queries.length <= rows), T.Or(cols == 1, scoring.keys.length <= cols)
    )


def _has_bad_page(scoring: Scoring, pages: Pages, split: Expr, splits: Expr) -> Expr:
    """Whether a page that is seen or appended to is outside the cache. Each split checks a share of them."""
    keys = scoring.keys
    first = maximum(minimum(scoring.seen_keys().start, keys.length - keys.appended), 0)
    start = settled(quotient(keys.start + first, pages.size))
    stop = settled(T.Select(first < keys.length, tiles_in(keys.start + keys.length, pages.size), start))

    def is_bad(column: Expr) -> Expr:
        return T.Not(pages.has(settled(pages.table[keys.slot, column])))

    return _holds_for_any(is_bad, Span(start, stop), split, splits)


def _holds_for_any(test: Callable[[Expr], Expr], indices: Span, share: Expr, shares: Expr) -> Expr:
    """Whether `test` holds for an index in one of so many equal shares. The lanes take an index each."""
    size = settled(tiles_in(indices.stop - indices.start, shares))
    start = settled(indices.start + share * size)
    stop = settled(minimum(start + size, indices.stop))
    found = variable(0)
    with T.serial(tiles_in(maximum(stop - start, 0), WARP)) as step:
        index = settled(minimum(start + step * WARP + lane(), stop - 1))
        assign(found, found | T.Cast("int32", test(index)))
    return settled(T.any_sync(found)) != 0
