"""How fast this device copies and multiplies, which the workloads' rates are shares of."""

import torch

from benchmarks.workload import Setting
from fused_softmax.tuning.timing import median_seconds


def measure(setting: Setting) -> dict[str, float]:
    """For each second. A copy's bytes are those read and those written."""
    source = setting.randn(setting.sized(2**26, 2**28, 2**10))
    side = setting.sized(2048, 8192, 64)
    target, (a, b) = torch.empty_like(source), setting.randn(2, side, side)
    copy, product = median_seconds([lambda: target.copy_(source), lambda: a @ b], setting.device)
    return {"bytes": 2 * source.nbytes / copy, "flops": 2 * side**3 / product}
