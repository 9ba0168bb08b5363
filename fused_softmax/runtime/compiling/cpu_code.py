"""A CPU kernel's code at each stage, from the disk cache: its translation, and from that its library."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.compiling.records import CpuTranslation
from fused_softmax.runtime.compiling.translating import CPU_TRANSLATOR, translated
from fused_softmax.runtime.spec import Spec

INCLUDE = Path(__file__).parents[2] / "blocks" / "cpu" / "include"
FLAGS = (
    "-O3",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",  # this and the next let g++ vectorise selections, and change no result
    "-fno-trapping-math",
    "-fno-tree-loop-distribute-patterns",  # or clearing a few vectors becomes a slow memset
)


def translation(spec: Spec) -> CpuTranslation:
    return translated(spec, CPU_TRANSLATOR)


def library(code: CpuTranslation, flags: Sequence[str]) -> ctypes.CDLL:
    return build_library(code.source, INCLUDE, flags)
