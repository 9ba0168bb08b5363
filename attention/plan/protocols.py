"""What the shared plans ask of a machine.

A `Backend` plans the forward, decode and backward kernels. Its `Platform` has what does not depend on those
kernels' instructions, so all the GPU back ends share one.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from torch import Tensor

from attention.calls import Backward, Hvp, KeySelection
from attention.kernels.specs import AppendScalars, Goal, KeyListScalars, KeyScoresGrid, MergeGrid, Workers
from attention.kernels.variant import Variant
from attention.plan.launches import HeadAccess
from attention.plan.survey import Surveyed
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Target

Finish = Callable[[Tensor, Tensors], None]  # of a result, and the call's tensors
NewSchedule = Callable[[Tensors], Tensor]  # from the call's tensors to a table of `Scheduled` rows
Differentiate = Callable[[Tensors], Sequence[Tensor]]  # from the call's tensors to dq, dk and dv


class Program(Enum):
    """One of a back end's kernels. The value is its name in tuning tables."""

    FORWARD = "forward"
    DECODE = "decode"
    BACKWARD = "backward"
    JVP = "JVP"
    HVP = "HVP"


class DecodeRequest(NamedTuple):
    """What a plan asks of the decode kernel."""

    decoded: int  # it takes the sequences with up to so many queries
    num_splits: int  # 0 leaves the number to the back end


class Parts(NamedTuple):
    """Meta tensors with the shapes and strides through which a kernel sees partial results."""

    outs: Tensor
    lses: Tensor


class Division(NamedTuple):
    """How a backward pass is divided among workers, and what they sum into."""

    workers: Workers
    copies: int  # of the gradients that the workers do not own
    recorded_shape: tuple[int, ...]  # in which the kernel writes a `Record`, before it is summed to size
    learned_copies: int  # of `dcaptured`


class KeyScorer(NamedTuple):
    """A back end's kernel for the scores of `select_keys`, and the sizes that suit it."""

    bind: Callable[[KeyScoresGrid], Launch]
    access: HeadAccess
    keys_per_task: int
    max_rows_per_task: int
    workers: int  # threads, or SMs. A chunk may always have a row for each
    scratch_floats: int  # the scores of a chunk, beyond that


class Platform(Protocol):
    """The CPU or a GPU: how its kernels want tensors laid out, and its small kernels."""

    @property
    def target(self) -> Target: ...

    def padded_dims(self, work: Workload) -> Dims:
        """Returns the head dimensions that kernels see."""

    def may_be_latent(self, work: Workload) -> bool:
        """Whether a latent kernel should run, if v's address shows that it is the first columns of k."""

    def output_finisher(self, work: Workload) -> Finish | None:
        """Returns the step that ends a packed `out`, if there is one. It zeroes the padding tokens."""

    def append(
        self, variant: Variant, scalars: AppendScalars, *, interleaved: bool, quantises: bool, elements: int
    ) -> Launch:
        """Binds the append kernel, for a call that copies so many `elements`."""

    def key_lists(
        self, variant: Variant, scalars: KeyListScalars, options: Mapping[str, float], *, elements: int
    ) -> Launch:
        """Binds the kernel that writes sparse attention's key lists, from so many `elements` of indices."""

    def surveyed(self, work: Workload) -> Surveyed:
        """Plans the survey of a call's masks, if it has any that can make a kernel skip tiles."""

    def merge(self, parts: Parts, grid: MergeGrid, *, out_dtype: str, packed: bool) -> Launch:
        """Binds the merge kernel."""


class Backend(Protocol):
    """The forward, decode and backward kernels of a kind of machine. Launches take a call's tensors."""

    @property
    def platform(self) -> Platform: ...

    def serving(self, program: Program, variant: Variant, dims: Dims) -> "Backend":
        """Returns the back end that serves such a call: this one, or one that it hands the call to.

        Whichever serves a call's forward kernel also serves its decode kernel.
        """

    def max_decoded(self, work: Workload) -> int:
        """Returns up to how many queries a sequence should go to the decode kernel, not the forward."""

    def forward(self, work: Workload, decoded: int) -> Launch:
        """Plans the forward kernel, which skips the packed sequences with up to `decoded` queries.

        The launch writes the tensors `out`, `lse`, `shift` and `normaliser`.
        """

    def decode(self, work: Workload, request: DecodeRequest) -> Launch:
        """Plans the decode kernel and any merge. The launch writes the tensors `out` and `lse`.

        Sparse attention has no forward kernel, so for it this one also writes `shift` and `normaliser`.
        """

    def backward(self, work: Workload, call: Backward) -> tuple[Division, Differentiate]:
        """Plans the backward's kernels. They add O . dO to the tensor `delta`, if the call has one."""

    def weights(self, work: Workload, goal: Goal, workers: Workers) -> Launch:
        """Plans the weights kernel, whose workers each have one query head. See `WEIGHTS_TENSORS`."""

    def jvp(self, work: Workload) -> Launch:
        """Plans the forward with tangents. The launch also writes `out_tangent` and `lse_tangent`."""

    def hvp(self, work: Workload, call: Hvp) -> tuple[Division, Differentiate]:
        """Plans the tangent of the backward."""

    def key_scorer(self, work: Workload, call: KeySelection) -> KeyScorer:
        """Chooses the kernel for an indexer's scores. Its launch writes `scores` and `visible`."""
