"""A traced mod as a list of primitive operations, which passes through the custom ops as JSON."""

import json
from typing import NamedTuple

import torch

MAX_STEPS = 1000  # so many take seconds to compile for a CPU, and minutes for a GPU

# PyTorch's names. formulas.py has the formula and the derivative of each.
REAL = ("div", "exp2", "expm1", "log", "log1p", "sqrt", "pow", "tanh", "sigmoid", "erf", "sin", "cos", "atan")
ARITHMETIC = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "fmod", "floor", "round", "detach")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Step(NamedTuple):
    """One operation. `op` is a name above, "constant", "load", "cast", "where" or "quotient" (truncating)."""

    op: str
    dtype: str  # of the result. 16-bit floats count as float32
    operands: tuple[int, ...] = ()  # earlier steps
    value: float = 0  # of a constant, or the number of the captured tensor that a load reads


def inputs_of(mod: str) -> dict[str, torch.dtype]:
    """The arguments of a "score_mod" or "mask_mod"."""
    indices = dict.fromkeys(("batch", "head", "query", "key"), torch.int64)
    return {"score": torch.float32, **indices} if mod == "score_mod" else indices


def encode(steps: list[Step]) -> str:
    """The program as JSON. Its last step is the result."""
    return json.dumps(steps, separators=(",", ":"))


def decode(program: str) -> list[Step]:
    return [Step(op, dtype, tuple(operands), value) for op, dtype, operands, value in json.loads(program)]
