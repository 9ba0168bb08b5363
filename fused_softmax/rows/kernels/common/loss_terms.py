"""A row's cross-entropy from its statistics. Kernels evaluate this on TIR, and sharded classes on tensors.

With class weights w and smoothing s, over C classes, the loss is

    -(1 - s) * w[target] * log p[target] - s / C * sum(w * log p) + z_loss * lse^2.
"""

from typing import NamedTuple

from fused_softmax.rows.operations.losses import Value


class Statistics(NamedTuple):
    """What one row's loss depends on."""

    shift: Value
    log_sum: Value  # of exp(score - shift)
    target_distance: Value  # the shift minus the target's score
    target_weight: Value
    weights: Value = None  # sum(w), with smoothing
    distances: Value = None  # sum(w * (shift - score)), with smoothing


def loss_and_slope(
    row: Statistics, classes: Value, smoothing: Value | None, z_loss: Value | None
) -> tuple[Value, Value]:
    """Returns the loss, and its derivative by the LSE. An option that is off is None."""
    loss = row.target_weight * (row.log_sum + row.target_distance)
    slope = row.target_weight
    if smoothing is not None:
        kept = 1 - smoothing
        share = smoothing / classes
        loss = kept * loss + share * (row.weights * row.log_sum + row.distances)
        slope = kept * slope + share * row.weights
    if z_loss is not None:
        lse = row.shift + row.log_sum
        loss = loss + z_loss * lse * lse
        slope = slope + 2 * z_loss * lse
    return loss, slope
