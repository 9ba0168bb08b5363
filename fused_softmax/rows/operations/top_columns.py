"""The descriptor of listing the columns of each row's largest values. No public function calls it."""

import torch

from fused_softmax.rows.operations.descriptors import RESULT, Operand, Option, Passing, RowOperation, Span, X

MAX_COLUMNS = 2**24  # `KthLargest` counts in float32
NO_COLUMN = -1  # fills up the list of a row that has too few

LENGTH = Operand("length", Span.ROW, dtypes=(torch.int64,))  # the row's later columns are never read
COUNT = Option("count", 0, Passing.SCALAR)

TOP_COLUMNS = RowOperation(
    name="top_columns",
    kernel="fused_softmax.rows.kernels.common.top_columns:top_columns",
    operands=(X, LENGTH),
    options=(COUNT,),
    result=RESULT,
    result_dtype=torch.int32,
    state_size=10,  # of a round of a `Selection`
    iterates=True,
)
