"""The descriptor of a fused function's kernel, which is made at run time from its program."""

import functools
from dataclasses import dataclass

from fused_softmax.rows.operations.descriptors import Holds, Operand, Option, Passing, RowOperation, Span, X
from fused_softmax.rows.programs.passes import Pass, passes_of, shared_between_passes
from fused_softmax.rows.programs.program import INPUTS, Program, is_real, reached

MINUS_ZERO = Option("minus_zero", 0.0, Passing.SCALAR)  # see `unfused`

_COSTLY = ("exp", "exp2", "expm1", "log", "log1p", "pow", "tanh", "sigmoid", "erf", "sin", "cos", "atan")


@dataclass(frozen=True, kw_only=True)
class FusedOperation(RowOperation):
    """Runs a lowered program."""

    program: Program
    first_input: int | None  # the index of the input that is the operand `x`. With None, `x` is a dummy
    passes: tuple[Pass, ...]
    kept: int | None  # the step whose elements a tile that holds its rows keeps, unless it keeps a softmax's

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
    shared = shared_between_passes(program, passes)
    kept = _worth_keeping(program, passes, shared)
    return FusedOperation(
        name="fuse_rows",
        kernel="fused_softmax.rows.kernels.common.fused:fused",
        operands=tuple(operands),
        options=tuple(options),
        result=results[0],
        other_results=tuple(results[1:]),
        state_size=max((len(each.state) for each in passes), default=0),
        holds=_holds(program, passes, kept),
        merges=tuple(each.state_bytes for each in passes),
        temporaries=len(shared),
        in_float64=real == "float64",
        heeds_denormals=_heeds_denormals(program),
        program=program,
        first_input=first_input,
        passes=tuple(passes),
        kept=kept,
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


def _worth_keeping(program: Program, passes: list[Pass], shared: list[int]) -> int | None:
    """Returns the last value that passes share and that is costly, if no softmax needs its room."""
    if any(each.softmaxes for each in passes):
        return None
    has_columns = program.with_columns()
    for index in reversed(shared):
        needed = reached([index], lambda each: program.steps[each].operands if has_columns[each] else ())
        is_costly = any(has_columns[each] and program.steps[each].op in _COSTLY for each in needed)
        if is_costly and is_real(program.steps[index]):
            return index
    return None


def _holds(program: Program, passes: list[Pass], kept: int | None) -> Holds:
    writes_elements = any(result.has_columns for result in program.results)
    if len(passes) + int(writes_elements) < 2:
        return Holds.NOTHING
    return Holds.EXPONENTIALS if kept is not None or _keeps_softmax(program, passes) else Holds.SCORES


def _keeps_softmax(program: Program, passes: list[Pass]) -> bool:
    """Whether a tile should keep a softmax's exponentials. It has room for one's; logsumexp keeps none."""
    ops = {step.op for step in program.steps}
    if sum(len(each.softmaxes) for each in passes) != 1 or "softmax" not in ops or "logsumexp" in ops:
        return False
    # A gather computes its element anew, which must equal the row's own in a comparison.
    gathered = [step.operands[0] for step in program.steps if step.op == "gather"]
    needed = reached(gathered, lambda index: program.steps[index].operands)
    return not any(program.steps[index].op == "softmax" for index in needed)
