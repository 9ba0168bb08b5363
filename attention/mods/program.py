"""A traced mod as a list of primitive operations, which passes through the custom ops as JSON.

Besides the elementwise steps, it has its inputs, and "load", which reads an element of a captured tensor.
16-bit floats count as float32.
"""

import json

import torch

from fused_softmax.formulas.steps import Step


def inputs_of(mod: str) -> dict[str, torch.dtype]:
    """The arguments of a "score_mod" or "mask_mod"."""
    indices = dict.fromkeys(("batch", "head", "query", "key"), torch.int64)
    return {"score": torch.float32, **indices} if mod == "score_mod" else indices


def encode(steps: list[Step]) -> str:
    """The program as JSON. Its last step is the result."""
    return json.dumps(steps, separators=(",", ":"))


def decode(program: str) -> list[Step]:
    return [Step(op, dtype, tuple(operands), value) for op, dtype, operands, value in json.loads(program)]
