"""What the kernels of all GPU back ends have in common, and the specs of the small kernels around them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from attention.kernels.specs import AppendSpec, AttentionSpec, Integer, KeyListSpec, MergeSpec, SurveySpec
from attention.kernels.split_kv import DecodeRule
from attention.kernels.variant import Variant
from fused_softmax.runtime.spec import Spec

WIDEST_STRIP = 256  # of a head's columns, that one warp can accumulate
_COLUMN_STEP = 32  # a tile's width is a multiple of this


@dataclass(frozen=True)
class CudaSpec(AttentionSpec, ABC):
    """A GPU's forward, decode or backward kernel. Its head dimensions are compile-time."""

    threads: int
    dim: int
    value_dim: int

    @property
    @abstractmethod
    def shared_bytes(self) -> int:
        """The shared memory that a block needs, by which a planner picks the tiles that fit."""

    @property
    def is_wide(self) -> bool:
        """Whether several warps share each row of O, with a strip of its columns each."""
        return max(self.dim, self.value_dim) > WIDEST_STRIP

    def stored_width(self, dim: int) -> int:
        return stored_width(self.variant, dim)


class Total(Enum):
    """A float per query that the preprocess prepares for the backward's main loop."""

    OFFSET = auto()  # -LSE in base 2, with which a probability is one FMA and an exponential
    SHIFT = auto()
    NORMALISER = auto()
    DELTA = auto()  # rowsum(O * dO) - dLSE
    GIVEN_DELTA = auto()  # delta without rowsum(O * dO), which float32 may recompute


class BackwardSpec(CudaSpec):
    """A GPU's backward kernel, which uses the workspace of workspace.py."""

    @property
    @abstractmethod
    def dq_vector(self) -> int:
        """The floats per atomic addition to dQ's sums, which decides their order in the workspace."""

    @property
    def totals(self) -> tuple[Total, ...]:
        """What a step reads per query, in the workspace's order."""
        if self.variant.dtype == "float32":
            return Total.SHIFT, Total.NORMALISER, Total.DELTA, Total.GIVEN_DELTA
        if self.variant.grad_needs_scores:
            return Total.SHIFT, Total.NORMALISER, Total.DELTA
        return Total.OFFSET, Total.DELTA

    @property
    def totals_bytes(self) -> int:
        """The size of one tile's totals."""
        return element_bytes("float32") * self.queries * len(self.totals)


@dataclass(frozen=True)
class WorkspaceSpec(Spec):
    """The preprocess or the postprocess of a `BackwardSpec`, over its tiles of `queries`."""

    dtype: str
    dim: int
    queries: int
    lengths: tuple[str, ...]  # those of cu_seqlens_q and seqused_q that are given


@dataclass(frozen=True)
class Preprocess(WorkspaceSpec):
    program = "attention.kernels.gpu.workspace:preprocess"

    value_dim: int
    totals: tuple[Total, ...]


@dataclass(frozen=True)
class Postprocess(WorkspaceSpec):
    program = "attention.kernels.gpu.workspace:postprocess"

    vector: int  # the backward's `dq_vector`


class ForwardRule(NamedTuple):
    """Which sequences of a packed batch the forward kernel takes."""

    decoded: Integer  # it leaves those with up to so many queries to the decode kernel


class BackwardRule(NamedTuple):
    """How many tasks a sequence of a packed batch gets in the backward kernel."""

    max_tiles: Integer  # a longer sequence's tasks take several tiles of keys each


ScheduleRule = ForwardRule | DecodeRule | BackwardRule


class ScheduleScalars(NamedTuple):
    """What the schedule kernel knows of a call, besides its lengths and its `ScheduleRule`."""

    q0: int  # q's and k's slots, rows and heads. The kernel does not get the tensors
    q1: int
    q2: int
    k0: int
    k1: int
    k2: int
    batch: int
    appended: int
    left: int
    right: int
    size: int  # of a task's tile: its queries, or in the backward its keys
    tasks: int  # at most


@dataclass(frozen=True)
class CudaSchedule(Spec):
    program = "attention.kernels.gpu.schedule:schedule"

    lengths: Variant  # with only the tensors that say how long a sequence is
    rule: type[ScheduleRule]


@dataclass(frozen=True)
class CudaFinishPacked(Spec):
    program = "attention.kernels.gpu.finish_packed:finish_packed"

    is_gradient: bool  # it depends on the boundaries of both q and k. Otherwise it is O, and has an LSE


class CudaKeyLists(KeyListSpec):
    program = "attention.kernels.gpu.key_lists:key_lists"


class CudaSurvey(SurveySpec):
    program = "attention.kernels.gpu.survey:survey"


class CudaMerge(MergeSpec):
    program = "attention.kernels.gpu.merge:merge"


class CudaAppend(AppendSpec):
    program = "attention.kernels.gpu.append:append"


def tile_width(dim: int) -> int:
    """Returns a head's width in a GPU tile. Loads fill the excess with zeros."""
    return dim + -dim % _COLUMN_STEP


def stored_width(variant: Variant, dim: int) -> int:
    """Returns a cached head's width in elements of q's dtype, as which a kernel loads an 8-bit one."""
    return dim // element_bytes(variant.dtype) if variant.float8 else dim


def element_bytes(dtype: str) -> int:
    """Returns the size of float32, float16 or bfloat16."""
    return 4 if dtype == "float32" else 2
