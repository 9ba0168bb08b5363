"""Divides a lowered program's reductions into the fewest passes over a row.

A reduction joins the first pass after those whose results it needs. The softmax, log_softmax and logsumexp
of the same elements share one online softmax.
"""

from typing import NamedTuple

from fused_softmax.rows.programs.program import REDUCTIONS, SOFTMAXES, Program, is_real, reached

_BY_ONLINE_SOFTMAX = ("logsumexp", "exp_sum", "softmax_max", *SOFTMAXES)
_BYTES = {"float32": 4, "float64": 8, "int64": 8}


class Fold(NamedTuple):
    """Reductions that one loop takes together: one of any kind, or several sums."""

    op: str
    dtype: str  # in which the elements combine
    steps: tuple[int, ...]

    @property
    def state(self) -> list[str]:
        """The dtype of each value in its reducer's state."""
        if self.op in ("argmax", "argmin"):
            return [self.dtype, "float64"]  # the extreme, and its column
        if self.op == "var":
            return [self.dtype] * 3  # the count, the mean, and the sum of squares
        return [self.dtype] * len(self.steps)


class Pass(NamedTuple):
    """The reductions of one pass over a row."""

    softmaxes: tuple[int, ...]  # the steps whose elements each go through an online softmax
    folds: tuple[Fold, ...]
    state: tuple[str, ...]  # the dtypes of all their states

    @property
    def state_bytes(self) -> int:
        return sum(_BYTES[dtype] for dtype in self.state)


def passes_of(program: Program, real: str) -> list[Pass]:
    """Returns the passes that reduce. One more follows if a result has a value per element."""
    depths: list[int] = []  # the passes that come before each step's value
    by_pass: dict[int, list[int]] = {}
    for index, step in enumerate(program.steps):
        depth = max((depths[operand] for operand in step.operands), default=0)
        if step.op in (*REDUCTIONS, *SOFTMAXES):
            by_pass.setdefault(depth, []).append(index)
            depth += 1
        depths.append(depth)
    return [_pass_of(program, by_pass[depth], real) for depth in sorted(by_pass)]


def elements_read(program: Program, each: Pass) -> list[int]:
    """Returns the steps whose elements a pass reduces."""
    folded = [program.steps[index].operands[0] for fold in each.folds for index in fold.steps]
    return [*each.softmaxes, *folded]


def shared_between_passes(program: Program, passes: list[Pass]) -> list[int]:
    """Returns the values per element that a later pass takes over from an earlier one.

    The kernel says to compute them again. But where a row stays in registers, a compiler keeps them.
    """
    has_columns = program.with_columns()
    stored = [result.step for result in program.results if result.has_columns]
    computed: set[int] = set()
    shared: set[int] = set()

    def new_operands(index: int) -> tuple[int, ...]:
        return program.steps[index].operands if has_columns[index] and index not in computed else ()

    for roots in (*(elements_read(program, each) for each in passes), stored):
        needed = {index for index in reached(roots, new_operands) if has_columns[index]}
        shared |= {index for index in needed & computed if program.steps[index].op != "input"}
        computed |= needed
    return sorted(shared)


def _pass_of(program: Program, reductions: list[int], real: str) -> Pass:
    softmaxes: dict[int, None] = {}  # a set that keeps its order
    sums: dict[str, list[int]] = {}
    folds = []
    for index in reductions:
        step = program.steps[index]
        operand = program.steps[step.operands[0]]
        if step.op in _BY_ONLINE_SOFTMAX:
            softmaxes[step.operands[0]] = None
        elif step.op == "sum":
            sums.setdefault(real if is_real(step) else "int64", []).append(index)
        else:  # the reducers compare floats
            is_integer = not is_real(operand) and operand.dtype != "bool"
            folds.append(Fold(step.op, "float64" if is_integer else real, (index,)))
    folds += [Fold("sum", dtype, tuple(steps)) for dtype, steps in sums.items()]
    state = [real, real] * len(softmaxes) + [dtype for fold in folds for dtype in fold.state]
    return Pass(tuple(softmaxes), tuple(folds), tuple(state))
