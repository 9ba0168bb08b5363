"""The program of forward mode for the op `softmax`."""

import functools
import math
import operator

from fused_softmax.rows.programs.algebra import Algebra
from fused_softmax.rows.programs.program import Builder, Result
from fused_softmax.rows.programs.tangent import softmax_tangent


@functools.lru_cache(maxsize=256)
def tangent_program(is_log: bool, is_masked: bool, dtype: str, terms: tuple[tuple[str, float], ...]) -> str:
    """Returns a program that takes the op's result, in `dtype`, and then tangents, and gives the result's.

    `terms` has each of those tangents' dtype, and its factor in the tangent of the scores.
    """
    m = Algebra(Builder())
    y = m.input(0, dtype)
    scaled = [m.input(index, kind) * m.number(factor) for index, (kind, factor) in enumerate(terms, 1)]
    of_scores = functools.reduce(operator.add, scaled)
    if is_masked:  # a masked score has no effect, even if it is NaN
        of_scores = m.where(y == (-math.inf if is_log else 0), 0, of_scores)
    tangent = softmax_tangent(m, m.apply("exp", y) if is_log else y, of_scores, is_log)
    return m.builder.finish([Result(tangent.index, dtype, has_columns=True)]).encode()
