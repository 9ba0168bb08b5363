"""Turns a program into the one that a kernel is built from, in which no Python number has a value."""

import math
from collections.abc import Collection
from typing import NamedTuple

from fused_softmax.formulas.steps import Step
from fused_softmax.rows.programs.program import Builder, Program, Result, is_real

_MAX_NUMBERS = 128  # that are a kernel's parameters, for which a GPU has 4 KB. Any more are compiled in
# What rows without elements give. The recorder refuses their max, as PyTorch does.
_OF_NO_COLUMNS = {"count": 0, "sum": 0, "logsumexp": -math.inf, "var": math.nan, "gather": math.nan}


class Lowered(NamedTuple):
    """A kernel's program. A "number" has its index in `numbers`, and all floats have the dtype `real`."""

    program: Program
    numbers: list[float]
    real: str


def with_index_check(program: Program) -> Program | None:
    """Adds a last result: whether all of a row's gathers are within it. Returns None if there are none."""
    builder = Builder(program.steps)
    checks = [builder.is_in_row(step.operands[1]) for step in program.steps if step.op == "gather"]
    if not checks:
        return None
    is_valid = checks[0]
    for check in checks[1:]:
        is_valid = builder.add("bitwise_and", "bool", is_valid, check)
    return builder.finish([*program.results, Result(is_valid, "bool", has_columns=False)])


def lower(program: Program, uniform_inputs: Collection[int], has_no_columns: bool) -> Lowered:
    """`uniform_inputs` are expanded along the columns, so a row needs only one of their elements.

    With `has_no_columns`, only the results that have a value per row are left.
    """
    real = _widest_float(program)
    builder = Builder()
    numbers: list[float] = []
    moved: list[int] = []
    for step in program.steps:
        step = step._replace(operands=tuple(moved[each] for each in step.operands))
        if is_real(step):
            step = step._replace(dtype=real)

        if step.op == "number" and len(numbers) < _MAX_NUMBERS:
            numbers.append(step.value)
            step = step._replace(value=len(numbers) - 1)
        elif step.op == "number":
            step = step._replace(op="constant")
        elif step.op == "input" and step.value in uniform_inputs:
            step = step._replace(op="row_input")
        elif has_no_columns and step.op in _OF_NO_COLUMNS:
            value = _OF_NO_COLUMNS[step.op]
            step = Step("constant", step.dtype, value=value if is_real(step) else 0)
        moved.append(_add_simplified(builder, step))

    results = [result._replace(step=moved[result.step]) for result in program.results]
    if has_no_columns:
        results = [result for result in results if not result.has_columns]
    return Lowered(builder.finish(results), numbers, real)


def _widest_float(program: Program) -> str:
    """One float64 value per row that is only converted, such as a compiled Python number, widens nothing."""
    dtypes = [step.dtype for step in program.steps if step.op != "row_input"]
    dtypes += [result.dtype for result in program.results]
    return "float64" if "float64" in dtypes else "float32"


def _add_simplified(builder: Builder, step: Step) -> int:
    """Adds a step, unless it changes nothing. What an online softmax has found takes no pass."""
    operand = builder.steps[step.operands[0]] if step.operands else None
    if operand is not None and step.op in ("detach", "cast") and operand.dtype == step.dtype:
        return step.operands[0]
    if operand is not None and step.op == "amax" and operand.op == "softmax":
        return builder.add("softmax_max", step.dtype, *operand.operands)
    if operand is not None and step.op == "sum" and operand.op == "exp":
        power = builder.steps[operand.operands[0]]
        if power.op == "sub" and builder.steps[power.operands[1]] == Step(
            "amax", step.dtype, power.operands[:1]
        ):
            return builder.add("exp_sum", step.dtype, power.operands[0])  # the sum of exp(x - max(x))
    return builder.add(step.op, step.dtype, *step.operands, value=step.value)
