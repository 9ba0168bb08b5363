"""What the CPU's kernels are compiled for, and their own run-time scalars."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from attention.effects import (
    BACKWARD_EFFECTS,
    DECODE_EFFECTS,
    FORWARD_EFFECTS,
    SPARSE_BACKWARD_EFFECTS,
    TANGENT_EFFECTS,
    WEIGHTS_EFFECTS,
)
from attention.kernels.specs import (
    AppendSpec,
    AttentionSpec,
    Goal,
    KeyListSpec,
    KeyScoresSpec,
    MergeSpec,
    SurveySpec,
)
from attention.problem import LARGEST_TILE, MAX_HEAD_DIM


@dataclass(frozen=True)
class CpuSpec(AttentionSpec):
    """A CPU's forward, decode or backward kernel. `keys` is the max per step."""

    instructions: str  # of the matmuls: see `Packer`

    max_tiles: ClassVar[int] = 16  # of queries, per task
    panel_words: ClassVar[int] = LARGEST_TILE * MAX_HEAD_DIM  # a block mask's tile of the widest keys

    @property
    def max_queries(self) -> int:
        """The queries that a forward or backward task has room for."""
        return self.max_tiles * self.queries


class CpuForward(CpuSpec):
    program = "attention.kernels.cpu.forward:forward"
    effects = FORWARD_EFFECTS


class CpuBackward(CpuSpec):
    program = "attention.kernels.cpu.backward:backward"
    effects = BACKWARD_EFFECTS | SPARSE_BACKWARD_EFFECTS


class CpuJvp(CpuSpec):
    program = "attention.kernels.cpu.jvp:jvp"
    effects = TANGENT_EFFECTS


class CpuHvp(CpuSpec):
    program = "attention.kernels.cpu.hvp:hvp"
    effects = TANGENT_EFFECTS


class CpuDecode(CpuSpec):
    program = "attention.kernels.cpu.decode:decode"
    effects = DECODE_EFFECTS


class CpuPanelDecode(CpuSpec):
    """Decode's tasks on the forward's main loop, for a tile with enough rows to fill vectors."""

    program = "attention.kernels.cpu.forward:panel_decode"
    effects = DECODE_EFFECTS


@dataclass(frozen=True)
class CpuWeights(CpuSpec):
    program = "attention.kernels.cpu.weights:weights"
    effects = WEIGHTS_EFFECTS

    goal: Goal


class CpuKeyLists(KeyListSpec):
    program = "attention.kernels.cpu.key_lists:key_lists"


class CpuSurvey(SurveySpec):
    program = "attention.kernels.cpu.survey:survey"


class CpuMerge(MergeSpec):
    program = "attention.kernels.cpu.merge:merge"


class CpuAppend(AppendSpec):
    program = "attention.kernels.cpu.append:append"


@dataclass(frozen=True)
class CpuKeyScores(KeyScoresSpec):
    program = "attention.kernels.cpu.key_scores:key_scores"

    instructions: str  # of the matmuls: see `Packer`

    max_lines: ClassVar[int] = 1024  # a task's queries times their heads, whose panel stays in the L2


class Blocking(NamedTuple):
    """How the forward and the backward fit their work to the caches."""

    tiles_per_task: int  # of queries, which share each packed tile of keys
    keys_per_step: int


class KeyChunk(NamedTuple):
    """The keys that one launch of the backward takes."""

    has_all_keys: bool  # they are all that the LSE is over
    first_key: int
    stop_key: int
