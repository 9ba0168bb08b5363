"""Which function traces each row operation."""

from collections.abc import Callable

from fused_softmax.rows.kernels.common import cross_entropy, reductions, softmax
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.specs import REDUCTIONS

OPERATIONS: dict[str, Callable[[RowTile], None]] = {
    **dict.fromkeys(REDUCTIONS, reductions.reduce),
    **dict.fromkeys(("cumsum", "cumprod"), reductions.scan),
    **dict.fromkeys(("softmax", "log_softmax"), softmax.softmax),
    **{f"{op}_backward": softmax.softmax_backward for op in ("softmax", "log_softmax", "masked_log_softmax")},
    "logsumexp": softmax.logsumexp,
    "cross_entropy": cross_entropy.forward,
    "cross_entropy_backward": cross_entropy.backward,
}
