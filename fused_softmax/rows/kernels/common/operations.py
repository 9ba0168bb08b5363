"""Which function traces each row operation."""

from collections.abc import Callable

from fused_softmax.rows.kernels.common import cross_entropy, divergence, reductions, softmax
from fused_softmax.rows.kernels.common.row_tile import RowTile
from fused_softmax.rows.specs import REDUCTIONS

OPERATIONS: dict[str, Callable[[RowTile], None]] = {
    **dict.fromkeys(REDUCTIONS, reductions.reduce),
    **dict.fromkeys(("cumsum", "cumprod"), reductions.scan),
    **dict.fromkeys(("softmax", "log_softmax"), softmax.softmax),
    **{f"{op}_backward": softmax.softmax_backward for op in ("softmax", "log_softmax", "masked_log_softmax")},
    "logsumexp": softmax.logsumexp,
    **dict.fromkeys(("cross_entropy", "entropy"), cross_entropy.forward),
    **dict.fromkeys(("cross_entropy_backward", "entropy_backward"), cross_entropy.backward),
    "shard_statistics": cross_entropy.shard_statistics,
    "kl_divergence": divergence.forward,
    **dict.fromkeys(("kl_divergence_backward", "kl_teacher_backward"), divergence.backward),
}
