"""The descriptors of the elementwise kernels with which the linear losses sum and scale their gradients."""

from fused_softmax.rows.operations.descriptors import Operand, RowOperation, Span, X
from fused_softmax.rows.operations.softmax import FACTOR

_KERNELS = "fused_softmax.rows.kernels.common.gradient_steps"

ADDEND = Operand("addend", Span.ELEMENT)
REMAINDER = Operand("remainder", Span.ELEMENT)

# The result is `x + addend`, and `remainder` gets what rounding that to the result's dtype loses.
COMPENSATED_ADD = RowOperation(
    name="compensated_add",
    kernel=f"{_KERNELS}:compensated_add",
    operands=(X, ADDEND),
    other_results=(REMAINDER,),
    state_size=0,
)
# The result is `x * factor`, and 0 in a row whose factor is 0, even where `x` is NaN.
SCALE_ROWS = RowOperation(
    name="scale_rows", kernel=f"{_KERNELS}:scale_rows", operands=(X, FACTOR), state_size=0
)
