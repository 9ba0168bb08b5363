"""The CPU as a `Platform`, and how its kernels get their threads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from attention.kernels.cpu.specs import CpuAppend, CpuKeyLists, CpuMerge, CpuSurvey
from attention.kernels.specs import AppendScalars, KeyListScalars, MergeGrid
from attention.kernels.variant import Variant
from attention.options import ATTN_MASK, BLOCKS, KEY_MASK, TILE_KINDS
from attention.plan.launches import HeadAccess, bind_groups
from attention.plan.protocols import Finish, Parts
from attention.plan.survey import Survey, Surveyed
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.spec import Launch, dtype_name
from fused_softmax.runtime.targets import Cpu, threads_for

TURNS = 4  # tasks per thread, with which the threads end at about the same time
_ELEMENTS_PER_THREAD = 2**15  # of a copy or a merge, that are worth waking a thread for
_INDICES_PER_THREAD = 2**12
_CELLS_PER_THREAD = 2**6


class Threads(NamedTuple):
    """What the launch of a CPU kernel takes besides the kernel's parameters."""

    threads: int

    @classmethod
    def for_tasks(cls, tasks: int) -> "Threads":
        return cls(threads_for(tasks))


@dataclass(frozen=True)
class CpuPlatform:
    target: Cpu

    def padded_dims(self, work: Workload) -> Dims:
        return work.dims

    def may_be_latent(self, work: Workload) -> bool:
        """A tile of keys is still in the cache when it is read as values, so no kernel needs to know."""
        return False

    def output_finisher(self, work: Workload) -> Finish | None:
        return None

    def append(
        self, variant: Variant, scalars: AppendScalars, *, interleaved: bool, quantises: bool, elements: int
    ) -> Launch:
        threads = Threads.for_tasks(elements // _ELEMENTS_PER_THREAD + 1)
        return bind_groups(self.target, CpuAppend(variant, interleaved, quantises), scalars, threads)

    def key_lists(
        self, variant: Variant, scalars: KeyListScalars, options: Mapping[str, float], *, elements: int
    ) -> Launch:
        threads = Threads.for_tasks(elements // _INDICES_PER_THREAD + 1)
        return bind_groups(self.target, CpuKeyLists(variant), scalars, threads, **options)

    def surveyed(self, work: Workload) -> Surveyed:
        """The survey takes in the boolean masks, and any block mask, whose partial blocks it divides."""
        masks = [x for x in (ATTN_MASK, KEY_MASK) if (x.name, "bool") in work.variant.optional]
        survey = Survey(work, [*masks, BLOCKS] if work.has_blocks else masks)
        if not survey.is_useful:
            return Surveyed(work)
        threads = Threads.for_tasks(math.ceil(survey.table.numel() / _CELLS_PER_THREAD))
        launch = survey.bind(self.target, CpuSurvey, threads, result=TILE_KINDS)
        return Surveyed(replace(work, has_tile_kinds=True), launch)

    def merge(self, parts: Parts, grid: MergeGrid, *, out_dtype: str, packed: bool) -> Launch:
        spec = CpuMerge(dtype_name(parts.outs.dtype), out_dtype, packed)
        threads = Threads.for_tasks(math.ceil(parts.outs.numel() / _ELEMENTS_PER_THREAD))
        return bind_groups(self.target, spec, parts, grid, threads)


def splits_to_balance(tasks: int, threads: int) -> int:
    """Returns the fewest splits that give each thread the same number of tasks, or at least `TURNS`."""
    return min(threads // math.gcd(tasks, threads), math.ceil(TURNS * threads / tasks))


def _has_contiguous_rows(x: Tensor) -> bool:
    return x.stride(-1) == 1


def _contiguous_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


HEAD_ACCESS = HeadAccess(_has_contiguous_rows, _contiguous_copy)
