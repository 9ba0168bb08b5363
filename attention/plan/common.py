"""The planner: what the plans beside this file need to know about a call, and to ask of its machine."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from attention.kernels import specs
from attention.kernels.variant import Variant, kernel_scalars, optional_tensors
from attention.options import DMASK, PROBABILITIES
from attention.plan.block_sparse import block_lists_of
from attention.problem import (
    FLOAT8,
    batch_size,
    key_capacity,
    learned_tensors,
    problem_of,
    resolved,
)
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name
from fused_softmax.runtime.targets import VECTOR_BYTES

Step = Callable[[Tensors], Tensors]
Allocate = Callable[[Tensors], Tensor]  # from a call's tensors to a new one
Finish = Callable[[Tensor, Tensors], None]  # of a result and the call's tensors
Differentiate = Callable[[Tensors], Sequence[Tensor]]  # to dq, dk and dv

KEYS_PER_SPLIT = 256  # at least
ELEMENTS_PER_TASK = 2**15  # of a copy or a merge, that are worth waking a CPU thread for
_FEW_SUMS = 2**20


class Planner(ABC):
    """Plans one call. `tensors` are meta tensors, and a plan gets the real ones under the same names."""

    vector: int  # head dimensions are padded to a multiple of this
    most_decoded: ClassVar[int]  # up to so many queries, the decode kernel beats the forward one
    outer_loop: ClassVar[str]  # the backward kernel's is over the tiles of "q" or of "k"
    needs_delta: ClassVar[bool] = True  # even where it starts as 0 and is not returned
    reads_values: ClassVar[bool] = False  # whether a check may look at a tensor, which on a GPU is a sync
    has_latent_kernels: ClassVar[bool] = True
    finisher_zeroes_padding: ClassVar[bool] = False  # the packed tokens before and after all sequences
    most_copies: ClassVar[int] = 16  # of a gradient, in a deterministic backward pass
    append_kernel: ClassVar[type[specs.AppendSpec]]
    merge_kernel: ClassVar[type[specs.MergeSpec]]

    def __init__(self, target: Any, tensors: Tensors, scalars: dict[str, Any]) -> None:
        self.target, self.tensors, self.scalars = target, tensors, scalars
        self.captured = {name: x for name, x in tensors.items() if name.startswith("captured")}
        self.problem = problem = resolved(
            problem_of(tensors | scalars | {"captured": [*self.captured.values()]})
        )
        self.learned = tuple(n for n, flag in enumerate(scalars.get("learned", "")) if flag == "1")
        self.learned_size = sum(x.numel() for x in learned_tensors(problem, scalars.get("learned", "")))
        self.appended = tensors["new_k"].shape[1] if "new_k" in tensors else 0
        self.q, self.k, self.v, self.lengths = problem.q, problem.k, problem.v, problem.lengths
        self.batch, self.is_packed = batch_size(self.q, self.lengths), "cu_seqlens_q" in tensors
        self.capacity = key_capacity(self.k, self.lengths.block_table)
        self.float8, self.is_latent = dtype_name(self.k.dtype) * (self.k.dtype in FLOAT8), False
        if self.float8 and self.vector > 1:
            self.vector = VECTOR_BYTES
        self.dims = tuple(x.shape[3] + -x.shape[3] % self.vector for x in (self.k, self.v))
        self.is_empty = 0 in (self.batch, *(x.numel() for x in pick(tensors, "q k block_table").values()))
        self._optional = optional_tensors(problem)

    def as_latent(self) -> "Planner":
        """For the same call, where v is the first columns of k."""
        planner = copy.copy(self)
        planner.is_latent = True
        return planner

    def most_learned_copies(self) -> int:
        """Of `dcaptured`: as many as take about the memory of q's gradient."""
        if self.learned_size >= 2**31:
            raise ValueError("score_mod learns over 2^31 elements: pass the bias as attn_mask")
        return max(max(self.q.numel() // 2, _FEW_SUMS) // self.learned_size, 1)

    def variant(self, record: str = "") -> Variant:
        recorded = {"": None, "dmask": DMASK, "probabilities": PROBABILITIES}[record]
        return Variant.of(self.problem, recorded=recorded, learned=self.learned, latent=self.is_latent)

    def reader(self, spec: Any, more: str = "") -> Step:
        """Picks the problem's tensors and `more`, and copies those that the kernel cannot read in place."""
        names = ["q", "k", "v", *self._optional, *self.captured, *more.split()]
        names += [name for name in ("dmask", "probabilities", "dcaptured") if spec.variant.has(name)]
        heads = pick(self.tensors, "q k v out dout")
        copied = [name for name, x in heads.items() if not self.reads_in_place(x)]

        def read(tensors: Tensors) -> Tensors:
            inputs = {name: tensors[name] for name in names}
            for name in copied:
                inputs[name] = self.readable(inputs[name])
            if "blocks" in tensors:
                inputs["block_lists"] = block_lists_of(tensors["blocks"], self.problem, spec)
            return inputs

        return read

    def launcher(self, spec: Any, workers: int, **fixed: Any) -> Launch:
        """For a forward, decode or backward kernel, which has work for so many threads or blocks."""
        fixed |= kernel_scalars(self.problem, spec.variant)
        fixed |= dict(batch=self.batch, appended=self.appended, minus_zero=-0.0)
        return self.bind(self.target, spec, workers, **{"out_of_bounds_score": math.nan} | fixed)

    @staticmethod
    def bind(target: Any, spec: Any, workers: int, /, **fixed: Any) -> Launch:
        return binding.bind(target, spec, **fixed)

    def new_result(self, shape: Sequence[int], dtype: torch.dtype, fill: float = 0) -> Allocate:
        """Packed tokens outside every sequence are in no kernel's tile, and keep `fill`."""
        new = allocator(shape, dtype)
        if self.is_empty or self.is_packed:
            return lambda tensors: new(tensors["q"]).fill_(fill)
        return lambda tensors: new(tensors["q"])

    def new_tokens(self, shape: Sequence[int], like: str, new: Allocate | None = None) -> Allocate:
        """For a result with the tokens of "q" or of "k". `new` may give the tensor."""
        allocate = allocator(shape, self.q.dtype)
        empty = new or (lambda tensors: allocate(tensors["q"]))
        is_zeroed_later = self.finisher_zeroes_padding and f"seqused_{like}" not in self.tensors
        if self.is_empty or (self.is_packed and not is_zeroed_later):
            return lambda tensors: empty(tensors).zero_()
        return empty

    def finisher(self, like: str, *, is_gradient: bool) -> Finish:
        """What a result from `new_tokens` needs after the kernels have written it."""
        return lambda result, tensors: None

    def checking_indices(self, plan: Plan) -> Plan:
        """On a GPU that would cost a sync, and the kernels give NaN instead."""
        return plan

    def forward_swizzle(self) -> int:
        return 1

    def always_decodes(self) -> bool:
        return False

    def packed_workers(self, tasks: int) -> int:
        """`launcher`'s workers, for at most so many decode tasks."""
        return tasks

    @abstractmethod
    def spec(self, program: str, record: str = "") -> Any:
        """The kernel for "forward", "decode" or "backward"."""

    @abstractmethod
    def reads_in_place(self, x: Tensor) -> bool: ...

    @abstractmethod
    def readable(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def decode_grid(self, spec: Any, splits: int) -> tuple[int, int, int]:
        """For a dense batch: a task's KV heads, the splits unless given, and `launcher`'s workers."""

    @abstractmethod
    def wanted_decode_tasks(self) -> int:
        """How many tasks of equal length would keep the machine busy."""

    @abstractmethod
    def scheduler(self, spec: Any, tasks: int, **rule: int) -> Allocate:
        """Makes a packed batch's table of `Scheduled` rows. See kernels/gpu/schedule.py for the `rule`."""

    @abstractmethod
    def is_deterministic(self) -> bool: ...

    @abstractmethod
    def deterministic_splits(self, tasks: int) -> int:
        """How many splits of each task would keep the machine busy."""

    @abstractmethod
    def gradients(self, spec: Any, workers: dict[str, int], copies: int) -> Differentiate: ...


def pick(tensors: Tensors, names: str) -> Tensors:
    """Those of `names` that are there."""
    return {name: tensors[name] for name in names.split() if name in tensors}


def trimmed(x: Tensor, dim: int) -> Tensor:
    """Without the padding of its head dimension."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)


def summed(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


def dtypes_of(tensors: Tensors) -> tuple[tuple[str, str], ...]:
    return tuple((name, dtype_name(tensor.dtype)) for name, tensor in tensors.items())
