"""The descriptor of a fused function's kernel, which is made at run time from its program."""

import functools
from dataclasses import dataclass

from fused_softmax.rows.operations.descriptors import Holds, Operand, Option, Passing, RowOperation, Span, X
from fused_softmax.rows.programs.passes import Pass, passes_of, shared_between_passes
from fused_softmax.rows.programs.program import INPUTS, Program, is_real

MINUS_ZERO = Option("minus_zero", 0.0, Passing.SCALAR)  # see `unfused`


@dataclass(frozen=True, kw_only=True)
class FusedOperation(RowOperation):
    """Runs a lowered program."""

    program: Program
    first_input: int | None  # the index of the input that is the operand `x`. With None, `x` is a dummy
    passes: tuple[Pass, ...]

    def input(self, index: float) -> Operand:
        """Returns the operand that holds one of the program's inputs."""
        name = _input_name(int(index), self.first_input)
        return next(operand for operand in self.operands if operand.name == name)


def number_name(index: float) -> str:
    return f"number{int(index)}"


@functools.lru_cache(maxsize=256)
def fused_operation(program: Program, real: str, first_input: int | None) -> FusedOperation:
    """Returns the descriptor for a lowered program whose floats are `real`."""
    operands = [X]
    options = [MINUS_ZERO]
    for step in program.steps:
        if step.op in INPUTS and step.value != first_input:
            span = Span.ELEMENT if step.op == "input" else Span.ROW
            operands.append(Operand(_input_name(int(step.value), first_input), span))
        elif step.op == "number":
            options.append(Option(number_name(step.value), 0.0 if is_real(step) else 0, Passing.SCALAR))
    results = [
        Operand(f"result{index}", Span.ELEMENT if result.has_columns else Span.ROW)
        for index, result in enumerate(program.results)
    ]
    passes = passes_of(program, real)
    heeds_denormals = _heeds_denormals(program)
    return FusedOperation(
        name="fuse_rows",
        kernel="fused_softmax.rows.kernels.common.fused:fused",
        operands=tuple(operands),
        options=tuple(options),
        result=results[0],
        other_results=tuple(results[1:]),
        state_size=max((len(each.state) for each in passes), default=0),
        holds=_holds(program, passes, heeds_denormals),
        merges=tuple(each.state_bytes for each in passes),
        temporaries=shared_between_passes(program, passes),
        in_float64=real == "float64",
        heeds_denormals=heeds_denormals,
        program=program,
        first_input=first_input,
        passes=tuple(passes),
    )


def _input_name(index: int, first_input: int | None) -> str:
    return X.name if index == first_input else f"input{index}"


def _heeds_denormals(program: Program) -> bool:
    """Whether a tiny value that was flushed to 0 could become infinite or NaN, as its log would."""
    for step in program.steps:
        divides_by_data = step.op == "div" and program.steps[step.operands[1]].op != "number"
        if divides_by_data or step.op in ("log", "pow", "sqrt"):
            return True
    return False


def _holds(program: Program, passes: list[Pass], heeds_denormals: bool) -> Holds:
    writes_elements = any(result.has_columns for result in program.results)
    if len(passes) + int(writes_elements) < 2:
        return Holds.NOTHING
    # A tile has room for the exponentials of one softmax. They are flushed, and logsumexp's are not kept.
    ops = {step.op for step in program.steps}
    has_one_softmax = sum(len(each.softmaxes) for each in passes) == 1
    if has_one_softmax and "softmax" in ops and "logsumexp" not in ops and not heeds_denormals:
        return Holds.EXPONENTIALS
    return Holds.SCORES
