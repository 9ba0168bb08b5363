"""Plans the survey of a call's masks, by which kernels skip tiles: see kernels/common/survey.py."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from attention.descriptors import OptionalTensor
from attention.kernels.specs import BlockSizes, SurveySpec
from attention.kernels.variant import Variant, tensor_types
from attention.mods.stages import reads
from attention.options import ATTENTION_CHUNK, TILE_KINDS
from attention.plan.launches import Group, bind_attention
from attention.plan.workload import Workload
from attention.problem import CELL_KEYS, CELL_QUERIES, captured_name, value_of
from fused_softmax.runtime.launching.pages import meta
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Target

Result = TypeVar("Result")


@dataclass(frozen=True)
class Survey:
    """A survey of a call's `mask_mod`, if it has one, and of its `masks`."""

    work: Workload
    masks: Sequence[OptionalTensor] = ()

    @property
    def is_useful(self) -> bool:
        """Chosen queries lie anywhere, so they form no cells."""
        return bool(self.work.variant.mask_mod or self.masks) and self.work.all_queries is None

    @property
    def variant(self) -> Variant:
        """It has only what decides a cell's kind, so that calls with other options share the kernel."""
        whole = self.work.variant
        return Variant(
            dtype="",
            optional=tensor_types(self.work.length_tensors | self._mask_tensors),
            numbers=(ATTENTION_CHUNK.name,) if whole.has(ATTENTION_CHUNK) else (),
            mask_mod=whole.mask_mod,
            captured=whole.captured if whole.mask_mod else (),
        )

    @property
    def table(self) -> Tensor:
        """A meta tensor like `tile_kinds`. Sequences or heads with the same masks share their cells."""
        work = self.work
        slots, queries, _, _ = work.q.shape
        rows = queries // CELL_QUERIES + work.batch if work.is_packed else math.ceil(queries / CELL_QUERIES)
        columns = math.ceil(min(work.lengths.max_seqlen_k, work.capacity) / CELL_KEYS)
        if not work.length_tensors and not self._differs_along(0, "batch"):
            slots = 1
        return meta((slots, work.heads if self._differs_along(1, "head") else 1, rows, columns), torch.uint8)

    def bind(self, target: Target, kind: type[SurveySpec], *groups: Group, result: OptionalTensor) -> Launch:
        """Returns a launch that runs the survey, and adds its table to the call's tensors as `result`."""
        variant = self.variant
        captured = map(captured_name, range(len(variant.captured)))
        names = (*(tensor.name for tensor in variant.tensors), *captured)
        growing = tuple(name for name in self.work.growing if name in (*names, "k"))
        mask = self.work.problem.mask
        block_sizes = BlockSizes(mask.block_queries, mask.block_keys)
        launch = bind_attention(
            target, kind(variant), replace(self.work, growing=growing), block_sizes, *groups
        )
        shape = tuple(self.table.shape)

        def survey(tensors: Tensors) -> None:
            table = tensors["q"].new_empty(shape, dtype=torch.uint8)
            inputs = {name: tensors[name] for name in names}
            for name in ("q", "k"):  # it reads only their slots and rows, and so serves every dtype
                inputs[name] = table.new_empty((*tensors[name].shape[:2], 0))
            launch(inputs | {TILE_KINDS.name: table})
            tensors[result.name] = table

        return survey

    @property
    def _mask_tensors(self) -> Tensors:
        return {mask.name: value_of(self.work.problem, mask) for mask in self.masks}

    def _differs_along(self, axis: int, mod_input: str) -> bool:
        mask_mod = self.work.variant.mask_mod
        if mask_mod and reads(mask_mod, mod_input):
            return True
        return any(mask.shape[axis] > 1 for mask in self._mask_tensors.values())


@dataclass(frozen=True)
class Surveyed:
    """A call as attention's kernel sees it, and any survey that must run first."""

    work: Workload
    survey: Launch | None = None

    def before(self, kernel: Callable[[Tensors], Result]) -> Callable[[Tensors], Result]:
        survey = self.survey
        if survey is None:
            return kernel

        def launch(tensors: Tensors) -> Result:
            survey(tensors)
            return kernel(tensors)

        return launch
