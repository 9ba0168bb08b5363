"""The losses' formulas as steps of a program, from which their tangents and second derivatives are derived.

Each gives a row's loss, as the kernels in kernels/common/ do. Those also give the first gradient.
"""

import math

from fused_softmax.rows.programs.algebra import Algebra, Node


def scores_of(m: Algebra, logits: Node, scale: float, softcap: float = 0.0) -> Node:
    """Returns the logits scaled, and then capped."""
    if softcap:
        return m.number(softcap) * m.apply("tanh", logits * m.number(scale / softcap))
    return logits if scale == 1 else logits * m.number(scale)


def cross_entropy(
    m: Algebra, scores: Node, target: Node, weight: Node | None, smoothing: float, z_loss: float
) -> Node:
    log_p = m.apply("log_softmax", scores)
    weighted = log_p if weight is None else log_p * weight
    loss = -m.apply("gather", weighted, target)
    if smoothing:
        loss = m.number(1 - smoothing) * loss - m.number(smoothing) / m.count() * m.sum(weighted)
    if z_loss:
        lse = m.apply("logsumexp", scores)
        loss = loss + m.number(z_loss) * lse * lse
    return loss


def entropy(m: Algebra, scores: Node) -> Node:
    return -_expectation(m, scores, m.apply("log_softmax", scores))


def kl_divergence(m: Algebra, scores: Node, teacher_scores: Node) -> Node:
    """A row that the teacher masks whole is 0: both sides become the same constant."""
    is_empty = m.apply("amax", teacher_scores) == -math.inf
    scores = m.where(is_empty, 0, scores)
    teacher_scores = m.where(is_empty, 0, teacher_scores)
    log_ratio = m.apply("log_softmax", teacher_scores) - m.apply("log_softmax", scores)
    return _expectation(m, teacher_scores, log_ratio)


def _expectation(m: Algebra, scores: Node, values: Node) -> Node:
    """Returns the mean of `values` under the softmax. A class without probability adds 0, not 0 * inf."""
    p = m.apply("softmax", scores)
    return m.sum(p * m.where(p == 0, 0, values))
