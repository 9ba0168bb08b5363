"""A row's cross-entropy from its statistics. Kernels evaluate this on TIR, and sharded classes on tensors.

With class weights w and smoothing s, over C classes, the loss is

    -(1 - s) * w[target] * log p[target] - s / C * sum(w * log p) + z_loss * lse^2.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Statistics(NamedTuple):
    shift: Any
    log_sum: Any
    target_distance: Any  # the shift minus the target's score
    target_weight: Any
    weights: Any = None  # sum(w), with smoothing
    distances: Any = None  # sum(w * (shift - score)), with smoothing


def loss_and_slope(row: Statistics, classes: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The slope is the loss's derivative by the LSE. `options` has only those that are on."""
    loss, slope = row.target_weight * (row.log_sum + row.target_distance), row.target_weight
    if "smoothing" in options:
        kept, share = 1 - options["smoothing"], options["smoothing"] / classes
        loss = kept * loss + share * (row.weights * row.log_sum + row.distances)
        slope = kept * slope + share * row.weights
    if "z_loss" in options:
        lse = row.shift + row.log_sum
        loss, slope = loss + options["z_loss"] * lse * lse, slope + 2 * options["z_loss"] * lse
    return loss, slope
