"""The descriptor of drawing a token from each row of logits."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fused_softmax.checks import check_fraction, check_integer, check_not_negative
from fused_softmax.rows.operations.descriptors import RESULT, Operand, Option, Passing, RowOperation, Span, X

_KERNELS = "fused_softmax.rows.kernels.common.sampling"

MAX_VOCABULARY = 2**24  # kernels count and number tokens in float32; `torch.multinomial` has the same limit
NO_TOKEN = -1


def _check_top_k(name: str, value: Any) -> Any:
    value = check_integer(name, value)
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be a positive int64, or 0 to keep all tokens, not {value}")
    return value


class Control(NamedTuple):
    """An argument of `sample`: one number for all rows, unless there is a tensor with one per row."""

    number: Option
    per_row: Operand


def _control(number: Option, **fields: Any) -> Control:
    name = number.name
    per_row = Operand(f"{name}_per_row", Span.ROW, optional=True, broadcasts=True, public_name=name, **fields)
    return Control(number, per_row)


# Kernels take every number at run time, also at its default, so that one kernel serves all values.
TEMPERATURE = _control(Option("temperature", 1.0, Passing.SCALAR, check=check_not_negative))
TOP_K = _control(Option("top_k", 0, Passing.SCALAR, check=_check_top_k), dtypes=(torch.int32, torch.int64))
TOP_P = _control(Option("top_p", 1.0, Passing.SCALAR, check=check_fraction))
MIN_P = _control(Option("min_p", 0.0, Passing.SCALAR, check=check_fraction))
CONTROLS = (TEMPERATURE, TOP_K, TOP_P, MIN_P)

UNIFORM = Operand("uniform", Span.ROW, dtypes=(torch.float64,))  # each row's random number, from 0 to 1

SAMPLE = RowOperation(
    name="sample",
    kernel=f"{_KERNELS}:sample",
    operands=(X, UNIFORM, *(control.per_row for control in CONTROLS)),
    options=tuple(control.number for control in CONTROLS),
    result=RESULT,
    result_dtype=torch.int64,
    state_size=10,  # of a round of a `Selection`
    iterates=True,
    empty_value=None,
)
# For a target that raises on bad values: a row with no distribution gets NO_TOKEN.
SAMPLE_OR_NO_TOKEN = replace(SAMPLE, kernel=f"{_KERNELS}:sample_or_no_token")
