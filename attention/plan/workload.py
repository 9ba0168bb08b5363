"""The description of a call that a back end is given."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from torch import Tensor

from attention.calls import Record, Tangents
from attention.kernels.variant import TensorTypes, Variant, tensor_types
from attention.options import Lengths
from attention.problem import Problem, batch_size, key_capacity, max_named_keys
from fused_softmax.runtime.spec import Tensors

Dims = tuple[int, int]  # the head dimensions of keys and of values


class Side(Enum):
    """One of the two axes of the scores."""

    QUERIES = auto()
    KEYS = auto()


@dataclass(frozen=True)
class Workload:
    """One call's metadata, and what follows from it on any machine."""

    problem: Problem  # `resolved`, and of meta tensors
    appended: int = 0  # the new tokens of one sequence, or with `cu_seqlens_k_new` of all
    record: Record | None = None
    learned: tuple[int, ...] = ()
    is_latent: bool = False  # v is the first columns of k
    own_tensors: TensorTypes = ()  # the optional tensors that the op has besides the problem's
    all_queries: int | None = None  # if q has only chosen queries, how many they were chosen from
    tangents: Tangents | None = None  # in a JVP or an HVP
    growing: tuple[str, ...] = ()  # the tensors whose shapes and strides each launch reads: see growth.py
    has_tile_kinds: bool = False  # the kernel reads a survey's table, which includes any block mask

    @cached_property
    def variant(self) -> Variant:
        """What the forward, decode or backward kernel is specialised for."""
        recorded = self.record.value if self.record else None
        variant = Variant.of(
            self.problem,
            recorded=recorded,
            learned=self.learned,
            latent=self.is_latent,
            has_tile_kinds=self.has_tile_kinds,
        )
        own_tensors, learned = self.own_tensors, self.learned
        if self.tangents is not None:  # a JVP reads the learned tensors' tangents, but sums no gradient
            own_tensors, learned = tensor_types(self.tangents.optional), self.tangents.learned
        if not own_tensors:
            return variant
        return replace(variant, optional=variant.optional + own_tensors, learned=learned)

    @property
    def q(self) -> Tensor:
        return self.problem.q

    @property
    def k(self) -> Tensor:
        return self.problem.k

    @property
    def v(self) -> Tensor:
        return self.problem.v

    @property
    def lengths(self) -> Lengths:
        return self.problem.lengths

    @cached_property
    def length_tensors(self) -> Tensors:
        """The tensors that say where each sequence's rows are, by name."""
        return {name: x for name, x in self.lengths._asdict().items() if isinstance(x, Tensor)}

    @property
    def batch(self) -> int:
        return batch_size(self.q, self.lengths)

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """The GQA group size: how many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def dims(self) -> Dims:
        return self.k.shape[3], self.v.shape[3]

    @property
    def capacity(self) -> int:
        """The max number of keys that one sequence can have."""
        return key_capacity(self.k, self.lengths.block_table)

    @property
    def max_keys(self) -> int:
        """The max number of keys that one query can see."""
        indices = self.problem.mask.indices
        return self.capacity if indices is None else max_named_keys(self.problem, indices)

    @property
    def is_sparse(self) -> bool:
        """Whether `indices` name each query's keys."""
        return self.problem.mask.indices is not None

    @property
    def is_packed(self) -> bool:
        """Whether q has all the sequences in one slot."""
        return self.lengths.cu_seqlens_q is not None

    @property
    def has_blocks(self) -> bool:
        """Whether a block mask says which tiles to visit."""
        return self.problem.mask.blocks is not None

    @cached_property
    def is_empty(self) -> bool:
        """Whether there is no score to compute, so that no kernel runs."""
        table = self.lengths.block_table
        has_no_pages = table is not None and table.numel() == 0
        return has_no_pages or 0 in (self.batch, self.q.numel(), self.k.numel(), self.max_keys)
