"""What attention's kernels are compiled for, and the run-time scalars that all back ends give them.

Lengths, strides, windows and scales are run-time values, and so are in no spec. Each back end's folder has a
`specs.py` for its own kernels. Planners import these files, so none of them imports TileLang.

A group of scalars is a NamedTuple: a kernel declares its fields as parameters, and a planner fills them in.
"""

from dataclasses import dataclass
from enum import Enum, IntFlag, auto
from typing import Any, ClassVar, NamedTuple

from attention.effects import APPEND_EFFECTS, Effects
from attention.kernels.variant import Variant
from fused_softmax.runtime.spec import Spec

Integer = Any  # a Python integer in a planner, and a TIR expression in a kernel


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """A forward, decode or backward kernel, whose tile of scores is `queries` by `keys`."""

    effects: ClassVar[Effects]  # that the kernel implements

    variant: Variant
    queries: int
    keys: int

    def __post_init__(self) -> None:
        self.variant.check_implemented(self.title, self.effects)


@dataclass(frozen=True)
class MergeSpec(Spec):
    """A kernel that combines partial results by their LSEs, as split-KV needs."""

    dtype: str
    out_dtype: str
    packed: bool = False  # a `schedule` says where each sequence's parts are


@dataclass(frozen=True)
class AppendSpec(Spec):
    """A kernel that writes new tokens into a KV cache, and applies any rotary embedding."""

    variant: Variant
    interleaved: bool
    quantises: bool = False  # the cache has 8 bits, and the new tokens more

    def __post_init__(self) -> None:
        self.variant.check_implemented(self.title, APPEND_EFFECTS)


@dataclass(frozen=True)
class KeyScoresSpec(Spec):
    """A kernel that writes an indexer's scores, for `select_keys`."""

    variant: Variant
    has_key_scales: bool
    keys: int  # per task


@dataclass(frozen=True)
class KeyListSpec(Spec):
    """A kernel that turns sparse attention's `indices` into `key_lists`."""

    variant: Variant  # with only `indices`, `block_size` and the tensors that say where a sequence is


@dataclass(frozen=True)
class SurveySpec(Spec):
    """A kernel that finds the cells that a call's masks empty or keep whole, and writes `tile_kinds`."""

    variant: Variant  # with only the masks, and the tensors that say where a sequence is


class Goal(Enum):
    """What a weights kernel makes of P."""

    WEIGHTS = auto()  # it stores P, after any dropout
    STATISTICS = auto()  # each query's max score and entropy, and each key's mass
    DELTA = auto()  # rowsum(P * dP) for the weights' backward, which takes it as -dLSE


class ForwardScalars(NamedTuple):
    """How a forward kernel orders its tiles, and which it leaves out."""

    l2_swizzle: int  # how many heads' tiles are scheduled together
    decoded: int  # a packed sequence with up to so many queries is left to the decode kernel


class DecodeGrid(NamedTuple):
    """A decode kernel's tasks. In a packed batch these are bounds, and `schedule` has each sequence's own."""

    tasks: int
    splits: int
    heads_per_task: int  # KV heads


class Workers(NamedTuple):
    """A backward kernel's grid. `Worker` in common/gradients.py says what each worker takes."""

    batch_workers: int
    head_workers: int
    splits: int

    @property
    def total(self) -> int:
        return self.batch_workers * self.head_workers * self.splits


class MergeGrid(NamedTuple):
    """A merge kernel's tasks."""

    batch: int
    query_workers: int  # that share one sequence's queries


class KeyScoresGrid(NamedTuple):
    """The chunk of q's tokens that one launch scores, and its tasks."""

    tasks: int
    first_token: int  # counted through all of q's slots
    rows: int
    rows_per_task: int


class AppendScalars(NamedTuple):
    """An append kernel's tasks, and its queries' rotary positions."""

    tokens: int  # each task appends one key and rotates one query
    query_step: int  # from one query's position to the next: 1, or 0 if all have the first new key's


class KeyListScalars(NamedTuple):
    """What a key list kernel knows of a call besides its options. It gets neither q nor k."""

    batch: int
    key_slots: int
    key_rows: int


class BlockSizes(NamedTuple):
    """The size of a block mask's blocks, for the survey."""

    block_queries: int
    block_keys: int


class Fault(IntFlag):
    """What is wrong with a row of `indices`."""

    INDEX = auto()  # it names a key past the sequence's end
    PAGE = auto()  # a named key's page is outside the cache
    LENGTH = auto()  # the sequence has a bad boundary or length


class KeyListHeader(NamedTuple):
    """The start of a row of `key_lists`. The numbers of the query's blocks of keys follow."""

    length: Integer  # the keys in those blocks
    faults: Integer
    sequence: Integer  # the query's own
    slot: Integer  # and where its keys are, as in a `Sequence`
    start: Integer


LIST_HEADER = len(KeyListHeader._fields)


class Scheduled(NamedTuple):
    """A row of a packed batch's `schedule`. The rows are sorted, with the longest sequence first.

    One more row follows: the tile scheduler's counter, and the number of all tasks.
    """

    sequence: Integer
    tasks_before: Integer  # of one head; in decode, of all
    splits: Integer = 1  # this and the rest are for decode
    first_part: Integer = 0  # the first of the sequence's rows in the splits' results
    heads: Integer = 1  # the KV heads of a task
    first_query: Integer = 0
    queries: Integer = 0
