"""Sparse attention's plans: a kernel writes the key lists, and the usual plans then run over those.

The lists resolve the lengths, the packing and the causal mask. So to the attention kernels every token of q
is a sequence of one query, whose rows are the heads that share a KV head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attention.effects import SPARSE_EFFECTS
from attention.kernels.specs import LIST_HEADER, Fault, KeyListHeader, KeyListScalars
from attention.kernels.variant import Variant, kernel_scalars, tensor_types
from attention.options import BLOCK_SIZE, INDICES, KEY_LISTS, UNBOUNDED, Lengths, Mask
from attention.plan.protocols import Platform
from attention.plan.results import Allocate, Filled
from attention.plan.workload import Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors

_FAULTS = KeyListHeader._fields.index("faults")


def with_key_lists(platform: Platform, work: Workload, plan_for: Callable[[Workload], Plan]) -> Plan:
    """Returns `plan_for(work)`, or for sparse attention, a plan that writes the lists and runs over them."""
    mask = work.problem.mask
    if mask.indices is None or work.is_empty:
        return plan_for(work)
    work.variant.check_implemented("sparse attention", SPARSE_EFFECTS)
    if mask.left != UNBOUNDED:
        raise NotImplementedError("sparse attention does not implement window_size: leave it out")

    sources = {INDICES.name: mask.indices, **work.length_tensors}
    numbers = (BLOCK_SIZE.name,) if work.variant.has(BLOCK_SIZE) else ()
    variant = Variant("", tensor_types(sources), numbers)
    slots, queries, heads, chosen = mask.indices.shape
    launch = platform.key_lists(
        variant,
        KeyListScalars(batch=work.batch, key_slots=work.k.shape[0], key_rows=work.k.shape[1]),
        kernel_scalars(work.problem, variant),
        elements=mask.indices.numel(),
    )
    new_lists: Allocate = allocator((slots, queries, heads, LIST_HEADER + chosen), torch.int32)
    if platform.target.checks_values:  # compiling ahead of time launches nothing, and must find no fault
        new_lists = Filled(new_lists)
    return _WithKeyLists(
        sources=tuple(sources),
        new_lists=new_lists,
        launch=launch,
        block_size=mask.block_size if platform.target.checks_values else None,
        attend=plan_for(_over_lists(work)),
    )


def _over_lists(work: Workload) -> Workload:
    """Returns the call as the attention kernels see it. Only the pages are still theirs to look up."""
    problem = work.problem
    mask = Mask(indices=problem.mask.indices, block_size=problem.mask.block_size)
    lengths = Lengths(work.q.shape[1], work.capacity, block_table=problem.lengths.block_table)
    return replace(work, problem=problem._replace(mask=mask, lengths=lengths))


@dataclass(frozen=True)
class _WithKeyLists:
    sources: tuple[str, ...]  # the tensors that the lists are made from
    new_lists: Allocate
    launch: Launch
    block_size: int | None  # for the error, on a target that checks the lists
    attend: Plan

    def __call__(self, tensors: Tensors) -> Any:
        lists = tensors[KEY_LISTS.name] = self.new_lists(tensors["q"])
        self.launch({name: tensors[name] for name in (*self.sources, KEY_LISTS.name)})
        if self.block_size is not None and lists[..., _FAULTS].any():
            raise _error(tensors, lists[..., _FAULTS], self.block_size)
        return self.attend(tensors)


def _error(tensors: Tensors, faults: Tensor, block_size: int) -> ValueError:
    """Returns the error for the first list that has a fault."""
    slot, query, head = faults.nonzero()[0].tolist()
    row = f"indices[{query}, {head}]" if "cu_seqlens_q" in tensors else f"indices[{slot}, {query}, {head}]"
    if not faults[slot, query, head] & Fault.INDEX:
        return ValueError(
            f"block_table must hold values from 0 to {len(tensors['k']) - 1} where {row} names keys"
        )
    named = "a key" if block_size == 1 else f"a block of {block_size} keys"
    greatest = int(tensors[INDICES.name][slot, query, head].max())
    return ValueError(
        f"{row} holds {greatest}, which is {named} past its sequence's end: use -1 to name none"
    )
