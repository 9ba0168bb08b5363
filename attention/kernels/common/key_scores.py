"""The indexer's scores, for `select_keys`: what the kernels of all back ends share.

A launch scores a chunk of q's tokens, each into a row of `scores`, and writes to `visible` how many keys each
sees. A task has a few adjacent rows and one range of keys, so a single query's keys are split over the
machine. A task's rows are one *run* of queries per sequence that they belong to:

                keys
           +------+------+------+
    task   | run of sequence 0  |
    rows   | run of sequence 1  |      a task is one cell
           +------+------+------+
           | run of sequence 1  |

Only the order of a query's scores matters. So they lack the size of the scale, and `rectified` doubles them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from attention.kernels.common.ordering import binary_search
from attention.kernels.common.scoring import Scoring, settled_span
from attention.kernels.common.sequences import Index, RowSet
from attention.kernels.common.signature import Declarer, Parameters, integers
from attention.kernels.specs import KeyScoresGrid, KeyScoresSpec
from attention.options import CU_SEQLENS_Q
from fused_softmax.blocks import Span
from fused_softmax.blocks.scalars import all_of, maximum, minimum, quotient, remainder, tiles_in
from fused_softmax.runtime.language.tracing import Expr, assign, settled, variable

_HIGHEST_SCORE = 1e38  # a NaN or an overflow gets it, since `TOP_COLUMNS` takes only finite values


def key_scores_parameters(declare: Declarer, spec: KeyScoresSpec, heads: Parameters) -> Parameters:
    """The kernel's parameters. `heads` are q and k, as the back end declares them."""
    return {
        **heads,
        **declare.rows("weights", rank=3, dtype="float32"),
        **(declare.strided("key_scales", rank=2, dtype="float32") if spec.has_key_scales else {}),
        **declare.optional(spec.variant),
        **declare.rows("scores", rank=2, dtype="float32"),
        **declare.rows("visible", rank=1, dtype="int64"),
        **integers(*KeyScoresGrid._fields, "left", "right"),
        "sign": T.float32(),  # of the scale
    }


@dataclass(frozen=True)
class Run:
    """`count` adjacent queries of one sequence, from `position` on, and the task's keys that they see."""

    spec: KeyScoresSpec
    scoring: Scoring
    row: Expr  # the first query's, in `scores`
    position: Expr
    count: Expr
    is_valid: Expr  # False for a token that is in no sequence, and for more keys than `scores` has columns
    keys: Span
    writes_visible: Expr  # one of the tasks that share the rows does

    def token(self, query: Expr) -> Index:
        """The first two indices of one of the run's queries, in q and in the weights."""
        return self.scoring.queries.locate(self.position + query)

    def key_rows(self, keys: Span) -> RowSet:
        return self.scoring.keys.rows(keys, head=0, seen=self.keys)

    def rectified(self, product: Expr) -> Expr:
        """Twice the ReLU of q . k under the scale's sign. Unlike a max, it loses no NaN or infinity."""
        return self.scoring.args.sign * product + _absolute(product)

    def key_factor(self, key: Expr) -> Expr:
        """What a key's score is multiplied by. A key past the run's last gets that one's."""
        args = self.scoring.args
        factor = _absolute(args.sign)  # under a scale of 0, all keys tie
        if not self.spec.has_key_scales:
            return factor
        return factor * args.key_scales[self.scoring.keys.locate(minimum(key, self.keys.stop - 1))]

    def store_score(self, query: Expr, key: Expr, score: Expr) -> None:
        score = T.bind(score)
        finite = T.Select(_absolute(score) < _HIGHEST_SCORE, score, T.float32(_HIGHEST_SCORE))
        T.buffer_store(self.scoring.args.scores, finite, [self.row + query, key])

    def store_visible(self, query: Expr, has_valid_indices: Expr = True) -> None:
        """Writes how many keys a query sees, which are always its sequence's first."""
        position = self.position + query
        seen = maximum(self.scoring.keys_seen_by(Span(position, position + 1)).stop, 0)
        visible = T.Select(all_of(self.is_valid, has_valid_indices), seen, 0)
        T.buffer_store(self.scoring.args.visible, T.cast(visible, "int64"), [self.row + query])


@contextmanager
def each_run(spec: KeyScoresSpec, args: Any, task: Expr) -> Iterator[Run]:
    """A loop over a task's runs. Neighbouring tasks have the same keys, which they then share in the L2."""
    groups = settled(tiles_in(args.rows, args.rows_per_task))
    first_key = settled(quotient(task, groups) * spec.keys)
    row = variable(remainder(task, groups) * args.rows_per_task)
    stop = settled(minimum(row + args.rows_per_task, args.rows))
    with T.While(row < stop):
        batch, token = _locate(spec, args, settled(args.first_token + row))
        scoring = Scoring.of(args, spec.variant, batch)
        position = settled(token - scoring.queries.start)
        is_query = settled(all_of(position >= 0, position < scoring.queries.length))
        count = settled(T.Select(is_query, minimum(scoring.queries.length - position, stop - row), 1))
        is_valid = settled(all_of(is_query, scoring.keys.length <= args.scores.shape[1]))
        seen = T.Select(is_valid, scoring.keys_seen_by(Span(position, position + count)).stop, 0)
        keys = settled_span(Span(first_key, minimum(first_key + spec.keys, seen)))
        yield Run(spec, scoring, row, position, count, is_valid, keys, writes_visible=first_key == 0)
        assign(row, row + count)


def _locate(spec: KeyScoresSpec, args: Any, token: Expr) -> tuple[Expr, Expr]:
    """The sequence of one of q's tokens, counted through all slots, and the token's row in its slot."""
    if spec.variant.has(CU_SEQLENS_Q):
        boundaries = args.cu_seqlens_q
        return binary_search(token, lambda batch: boundaries[batch], boundaries.shape[0] - 1), token
    return settled(quotient(token, args.q.shape[1])), remainder(token, args.q.shape[1])


def _absolute(value: Expr) -> Expr:
    return T.call_pure_extern("float32", "fabsf", value)
