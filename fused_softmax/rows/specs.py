"""The compile-time choices of the row kernels."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from fused_softmax.runtime.spec import Spec

# Operands with these names have a value for each element. Any other has one for each row.
INPUTS = ("x", "grad", "teacher", "mask", "bias", "weight")
ELEMENTWISE = (*INPUTS, "out")
BY_COLUMN = ("weight", "classes")  # these have one dimension, which all rows share

# An element is found by two outer indices, a row and a column. Columns are what is reduced.
AXES = ("outer", "inner", "row", "column")

# Each reduction, and its value for a row of no elements, if it has one.
REDUCTIONS = {
    **{"sum": 0.0, "mean": math.nan, "max": None, "min": None, "prod": 1.0, "norm2": 0.0},
    **{"logsumexp": -math.inf, "var": math.nan, "std": math.nan, "argmax": None, "argmin": None},
}
# The first dimension of each loss's operand "totals". cross_entropy.py and divergence.py explain them.
ROW_TOTALS = {
    "cross_entropy": ("loss", "target_weight", "shift", "grad_scale"),
    "entropy": ("loss", "target_weight", "shift", "grad_scale", "entropy"),
    "shard_statistics": ("shift", "sum", "has_target", "score", "target_weight", "weights", "distances"),
    "kl_divergence": ("loss", "shift", "normaliser", "teacher_shift", "teacher_normaliser", "mean_excess"),
}

# In float32, these would lose digits or overflow where PyTorch's CPU kernels do not.
_WIDENING = ("sum", "mean", "prod", "norm2", "var", "std", "cumsum", "cumprod")
_STATE_SIZES = {"var": 3, "std": 3, "argmax": 2, "argmin": 2, "entropy": 3, "kl_divergence": 5}
_STATE_SIZES |= dict.fromkeys(("softmax", "log_softmax", "logsumexp", "cross_entropy", "shard_statistics"), 2)
_STATE_SIZES |= {f"{op}_backward": 0 for op in ("cross_entropy", "entropy", "kl_divergence", "kl_teacher")}


@dataclass(frozen=True)
class Task:
    """What is computed. An option is on if its operand or its scalar is there."""

    op: str
    operands: tuple[tuple[str, str], ...]  # (name, dtype)
    scalars: tuple[str, ...] = ()
    causal: bool = False

    @functools.cached_property
    def dtypes(self) -> dict[str, str]:
        return dict(self.operands)

    @property
    def inputs(self) -> list[str]:
        """The operands that are read whole. Without smoothing, only the target's weight is."""
        unread = () if "smoothing" in self.scalars else ("weight",)
        return [name for name in INPUTS if name in self.dtypes and name not in unread]

    @property
    def writes_elements(self) -> bool:
        return "out" in self.dtypes

    @property
    def scans(self) -> bool:
        return self.op in ("cumsum", "cumprod")

    @property
    def rereads(self) -> bool:
        """Whether the task reads a row again after reducing it, and so gains by holding all of it."""
        return self.writes_elements and self.state_size > 0 and not self.scans

    @property
    def accumulator(self) -> str:
        if "totals" in self.dtypes:
            return self.dtypes["totals"]
        dtype = self.dtypes["out" if self.op in ("softmax", "log_softmax") else "x"]
        return "float64" if dtype == "float64" or (dtype == "float32" and self.op in _WIDENING) else "float32"

    @property
    def state_size(self) -> int:
        """How many values sum up a part of a row."""
        smooths = self.op in ROW_TOTALS and "smoothing" in self.scalars
        return _STATE_SIZES.get(self.op, 1) + 2 * smooths


@dataclass(frozen=True)
class RowKernel(Spec):
    task: Task
    across: bool  # vectors hold neighbouring rows, rather than neighbouring columns
    streams: bool  # a row may be wider than a tile
    phase: Literal["whole", "fold", "merge"]  # split rows take two launches: fold, then merge

    @property
    def title(self) -> str:
        return self.task.op


@dataclass(frozen=True)
class CpuRows(RowKernel):
    program = "fused_softmax.rows.kernels.cpu.row_kernel:row_kernel"
    schedule = "static"  # tasks are equal, and a thread finds its rows in its own cache

    vector: ClassVar[int] = 16  # kStagedLanes in blocks/cpu/include/staging.h
    most_rows: ClassVar[int] = 256  # in a tile whose vectors lie across them

    capacity: int  # the most elements in a tile
    in_place: bool = False  # a tile across adjacent rows is read once, where it lies


@dataclass(frozen=True)
class TileShape:
    rows: int
    cols: int
    threads: int
    lanes: int  # the threads that share a row


@dataclass(frozen=True)
class CudaRows(RowKernel):
    program = "fused_softmax.rows.kernels.cuda.row_kernel:row_kernel"

    tile: TileShape
    layout: str
    vector: int
    aligned: tuple[str, ...]  # the operands that move in vectors
    bounds: str  # which tiles test for the end of the row: "none", all ("masked") or the last ("branched")
    unaligned_ends: bool = False  # rows begin or end inside a vector; those elements move one to a lane
    cluster: int = 1  # the blocks that share a row, with one tile each
    flat: bool = False  # the outer and inner axes have size 1, so a block finds its rows without dividing
    resident: int = 1  # ptxas leaves registers for this many blocks on a processor
