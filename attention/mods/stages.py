"""Finds how often each step of a mod must be computed for a tile of one head's scores."""

from collections.abc import Collection, Sequence
from enum import Enum, auto

from attention.mods.program import decode
from fused_softmax.formulas.steps import COMPARISONS, Step

# An int64 step that is a * query + b * key + what is the same in the whole tile has the factors (a, b).
Factors = tuple[float, float]

_POSITIONS: dict[str, Factors] = {"query": (1, 0), "key": (0, 1)}
_WEIGHTS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}  # of a linear step's operands


class Stage(Enum):
    """What a step has one value for."""

    TILE = auto()
    QUERY = auto()
    KEY = auto()
    DIAGONAL = auto()  # it depends on query - key alone
    SCORE = auto()


_OF_INPUT = {"score": Stage.SCORE, "query": Stage.QUERY, "key": Stage.KEY}


def stages_of(steps: Sequence[Step], learned: Collection[int], *, has_diagonals: bool) -> list[Stage]:
    """Returns each step's stage. `has_diagonals` says that the tile's queries are consecutive.

    What follows from a load of a `learned` tensor is computed for each score, together with its derivative.
    """
    stages: list[Stage] = []
    factors: list[Factors | None] = []
    for step in steps:
        operands = [steps[each] for each in step.operands]
        own = _factors(step, operands, [factors[each] for each in step.operands])
        varying = {stages[each] for each in step.operands} - {Stage.TILE}
        if step.op in _OF_INPUT:
            stage = _OF_INPUT[step.op]
        elif any(each.op == "load" and each.value in learned for each in operands):
            stage = Stage.SCORE
            own = None
        elif not varying:
            stage = Stage.TILE
            own = (0, 0)
        elif has_diagonals and _starts_a_diagonal(step, operands, own):
            stage = Stage.DIAGONAL
        else:
            stage = varying.pop() if len(varying) == 1 else Stage.SCORE
        stages.append(stage)
        factors.append(own)
    return stages


def with_operands(steps: Sequence[Step], numbers: Collection[int]) -> set[int]:
    """Returns the `numbers` of some steps, and those of all the steps that they follow from."""
    needed = set(numbers)
    for number in reversed(range(len(steps))):
        if number in needed:
            needed.update(steps[number].operands)
    return needed


def reads(program: str, name: str) -> bool:
    """Whether a mod uses its input of that name."""
    steps = decode(program)
    return any(steps[each].op == name for step in steps for each in step.operands)


def _starts_a_diagonal(step: Step, operands: Sequence[Step], factors: Factors | None) -> bool:
    if step.op in COMPARISONS:  # of the bare positions, since a sum might overflow for only some queries
        return {each.op for each in operands} == set(_POSITIONS)
    return factors is not None and factors[0] == -factors[1] != 0


def _factors(step: Step, operands: Sequence[Step], of_operands: Sequence[Factors | None]) -> Factors | None:
    """Returns a step's factors, or None if it is not linear in the positions."""
    if step.op in _POSITIONS:
        return _POSITIONS[step.op]
    linear = [each for each in of_operands if each is not None]
    if step.dtype != "int64" or len(linear) < len(operands):
        return None
    weights: Sequence[float]
    if step.op == "mul" and any(each.op == "constant" for each in operands):
        weights = [each.value for each in reversed(operands)]  # a constant's own factors are 0
    elif step.op in _WEIGHTS:
        weights = _WEIGHTS[step.op]
    else:
        return None
    terms = list(zip(weights, linear, strict=True))
    return sum(weight * a for weight, (a, _) in terms), sum(weight * b for weight, (_, b) in terms)
