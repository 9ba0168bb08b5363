"""The launch that lists the columns of each row's largest values."""

import torch

from fused_softmax.rows.operations.descriptors import RESULT, Settings, X
from fused_softmax.rows.operations.top_columns import COUNT, LENGTH, TOP_COLUMNS
from fused_softmax.rows.plan.backend import launcher
from fused_softmax.rows.plan.geometry import Placement
from fused_softmax.rows.plan.problem import RowCall, placed_problem
from fused_softmax.rows.plan.sampling import searching_backend
from fused_softmax.runtime.spec import Launch
from fused_softmax.runtime.targets import Target


def bind_top_columns(target: Target, rows: int, cols: int, count: int) -> Launch:
    """Binds `TOP_COLUMNS`, whose one kernel serves every width.

    The launch takes contiguous tensors: `x`, float32 (rows, cols); `length`, int64 (rows,); and `result`,
    int32 (rows, count), which it writes.
    """
    call = RowCall(TOP_COLUMNS, dim=1, dtype=torch.int32, settings=Settings(((COUNT, count),)))
    placements = {
        X.name: Placement.contiguous(torch.float32, (rows, cols)),
        LENGTH.name: Placement.contiguous(torch.int64, (rows,)),
        RESULT.name: Placement.contiguous(torch.int32, (rows, count)),
    }
    problem = placed_problem(call, placements)
    assert problem is not None  # contiguous matrices never need too many axes
    return launcher(searching_backend(target, max_warp_cols=0), problem)
