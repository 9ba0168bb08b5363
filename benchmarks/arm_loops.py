"""Counts the instructions in the CPU kernels' inner loops, compiled for Arm. Nothing is run or timed.

It needs aarch64-linux-gnu-g++, which is g++ itself on Arm, and a cross compiler elsewhere.
"""

import functools
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tabulate import tabulate

from attention import flash_attn_func, flash_attn_with_kvcache
from fused_softmax import softmax
from fused_softmax.runtime.compiling import cpu_code
from fused_softmax.runtime.compiling.cxx import LANGUAGE_FLAGS
from fused_softmax.runtime.targets import Cpu
from fused_softmax.tools.precompile import kernels_of

COMPILER = "aarch64-linux-gnu-g++"

# What a loop is there to do, as a pattern of one vector instruction. Scalar code matches none.
_PRODUCT = r"(fmla|bfdot) v\d+\.4s, .*[sh]$"
_PRODUCT_BY_LANE = r"(fmla|bfdot) v\d+\.4s, .*\]$"
_MATRIX_PRODUCT = r"bfmmla "
_EXPONENTIAL = r"shl v\d+\.4s, .*, 23$"  # which makes its power of two
_MAXIMUM = r"(fcmgt|fmaxnm) v\d+\.4s"
_SCALING = r"fmul v\d+\.4s"

_LABEL = re.compile(r"(\.L\d+):")
_CONDITIONAL_BRANCH = re.compile(r"(?:b\w\w|[ct]bn?z) .*(\.L\d+)$")
_EXIT = re.compile(r"(b|bl|ret)\b")
_VECTOR_ON_STACK = re.compile(r"(ld|st)[rp] q.*\[sp\b")

Call = Callable[[torch.dtype], object]


def _forward(dtype: torch.dtype) -> object:
    return flash_attn_func(*torch.empty(3, 1, 512, 8, 64, dtype=dtype))


def _decode(dtype: torch.dtype) -> object:
    q = torch.empty(1, 1, 8, 64, dtype=dtype)
    return flash_attn_with_kvcache(q, *torch.empty(2, 1, 64, 2, 64, dtype=dtype))


def _softmax(dtype: torch.dtype) -> object:
    return softmax(torch.empty(4096, 1024, dtype=dtype))


class Counts(NamedTuple):
    """Of one iteration."""

    instructions: int
    operations: int  # those among them that do the loop's work
    spills: int  # loads and stores of vectors on the stack

    @property
    def per_operation(self) -> float:
        return self.instructions / self.operations


@dataclass(frozen=True)
class Loop:
    """The inner loop of a call's kernel that does `operation` with the fewest other instructions."""

    name: str
    call: Call
    dtype: torch.dtype
    operation: str

    def counts(self) -> Counts:
        found = []
        for body in inner_loops(_assembly(self.call, self.dtype)):
            operations = _count(self.operation, body)
            # An exponential has products and a comparison too.
            if operations and (self.operation == _EXPONENTIAL or not _count(_EXPONENTIAL, body)):
                found.append(Counts(len(body), operations, _count(_VECTOR_ON_STACK.pattern, body)))
        if not found:
            raise RuntimeError(f"{self.name}: no loop does this with vector instructions")
        return min(found, key=lambda counts: counts.per_operation)


LOOPS = (
    Loop("Attention's matmul, FMLA", _forward, torch.float32, _PRODUCT_BY_LANE),
    Loop("Attention's matmul, BFMMLA", _forward, torch.bfloat16, _MATRIX_PRODUCT),
    Loop("Attention's exponentials", _forward, torch.float32, _EXPONENTIAL),
    Loop("Decode's Q K^T, FMLA", _decode, torch.float32, _PRODUCT),
    Loop("Decode's P V, FMLA", _decode, torch.float32, _PRODUCT_BY_LANE),
    Loop("Decode's Q K^T, BFDOT", _decode, torch.bfloat16, _PRODUCT),
    Loop("Decode's P V, BFDOT", _decode, torch.bfloat16, _PRODUCT_BY_LANE),
    Loop("Softmax's maximum", _softmax, torch.float32, _MAXIMUM),
    Loop("Softmax's exponentials", _softmax, torch.float32, _EXPONENTIAL),
    Loop("Softmax's scaling", _softmax, torch.float32, _SCALING),
)


def inner_loops(assembly: str) -> Iterator[list[str]]:
    """Yields the instructions from a label to a branch back to it, if no other loop or exit lies between."""
    since_exit: list[str] = []
    labels: dict[str, int] = {}  # their places in `since_exit`
    for line in assembly.splitlines():
        text = " ".join(line.split())
        label = _LABEL.fullmatch(text)
        if label:
            labels[label[1]] = len(since_exit)
        if not line.startswith("\t") or not text[:1].isalpha():  # a label, a directive or a comment
            continue
        since_exit.append(text)
        branch = _CONDITIONAL_BRANCH.match(text)
        if branch and branch[1] in labels:
            yield since_exit[labels[branch[1]] :]
        elif not _EXIT.match(text):
            continue
        since_exit = []
        labels = {}


def _count(pattern: str, body: list[str]) -> int:
    return sum(1 for instruction in body if re.match(pattern, instruction))


@functools.cache
def _assembly(call: Call, dtype: torch.dtype) -> str:
    cpu = Cpu("neon_bf16" if dtype == torch.bfloat16 else "neon")
    spec, *_ = kernels_of(lambda: call(dtype), cpu)
    command = [
        COMPILER,
        *LANGUAGE_FLAGS,
        *cpu.flags,
        f"-I{cpu_code.INCLUDE}",
        "-w",
        "-S",
        "-xc++",
        "-",
        "-o-",
    ]
    return subprocess.check_output(command, input=cpu_code.translation(spec).source, text=True)


def main() -> None:
    table = []
    for loop in LOOPS:
        counts = loop.counts()
        table.append((loop.name, counts.instructions, counts.operations, counts.per_operation, counts.spills))
    headers = ("Loop", "Instructions", "Vector operations", "Instructions per operation", "Spills")
    print(tabulate(table, headers, "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
