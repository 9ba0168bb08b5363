"""Any GPU as a `Platform`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.kernels.gpu.specs import (
    WIDEST_STRIP,
    CudaAppend,
    CudaFinishPacked,
    CudaKeyLists,
    CudaMerge,
    CudaSurvey,
)
from attention.kernels.specs import AppendScalars, KeyListScalars, MergeGrid
from attention.kernels.variant import Variant
from attention.options import BLOCKS
from attention.plan.launches import HeadAccess, bind_groups
from attention.plan.protocols import Finish, Parts
from attention.plan.survey import Survey, Surveyed
from attention.plan.workload import Dims, Side, Workload
from attention.problem import CELL_KEYS, CELL_QUERIES
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name
from fused_softmax.runtime.targets import VECTOR_BYTES, Gpu

_LATENT_STEP = 128  # a latent head's values are a multiple of this: two strips of whole swizzled lines


@dataclass(frozen=True)
class GpuPlatform:
    target: Gpu

    def padded_dims(self, work: Workload) -> Dims:
        vector = _vector(work)
        dim, value_dim = work.dims
        return dim + -dim % vector, value_dim + -value_dim % vector

    def may_be_latent(self, work: Workload) -> bool:
        """A latent kernel loads K alone. There are such kernels only for wide heads."""
        dim, value_dim = work.dims
        has_latent_dims = dim > WIDEST_STRIP and dim >= value_dim and value_dim % _LATENT_STEP == 0
        return has_latent_dims and work.k.stride() == work.v.stride()

    def output_finisher(self, work: Workload) -> Finish | None:
        if work.is_empty or not work.is_packed:
            return None
        return _FinishPacked(self._bind_finisher(is_gradient=False), "cu_seqlens_q", "lse", "lse")

    def gradient_finisher(self, work: Workload, side: Side) -> Finish | None:
        """Like `output_finisher`, for dq or for dk and dv."""
        if not work.is_packed:
            return None
        own, other = "cu_seqlens_q", "cu_seqlens_k"
        if side is Side.KEYS:
            own, other = other, own
        return _FinishPacked(self._bind_finisher(is_gradient=True), own, "other_boundaries", other)

    def append(
        self, variant: Variant, scalars: AppendScalars, *, interleaved: bool, quantises: bool, elements: int
    ) -> Launch:
        return bind_groups(self.target, CudaAppend(variant, interleaved, quantises), scalars)

    def key_lists(
        self, variant: Variant, scalars: KeyListScalars, options: Mapping[str, float], *, elements: int
    ) -> Launch:
        return bind_groups(self.target, CudaKeyLists(variant), scalars, **options)

    def surveyed(self, work: Workload) -> Surveyed:
        """The survey of a `mask_mod` becomes the call's block mask. A packed batch can have none."""
        survey = Survey(work)
        if not survey.is_useful or work.has_blocks or work.is_packed:
            return Surveyed(work)
        mask = work.problem.mask._replace(
            blocks=survey.table, block_queries=CELL_QUERIES, block_keys=CELL_KEYS
        )
        with_blocks = replace(work, problem=work.problem._replace(mask=mask))
        return Surveyed(with_blocks, survey.bind(self.target, CudaSurvey, result=BLOCKS))

    def merge(self, parts: Parts, grid: MergeGrid, *, out_dtype: str, packed: bool) -> Launch:
        return bind_groups(
            self.target, CudaMerge(dtype_name(parts.outs.dtype), out_dtype, packed), parts, grid
        )

    def _bind_finisher(self, *, is_gradient: bool) -> Launch:
        return bind_groups(self.target, CudaFinishPacked(is_gradient), blocks=self.target.processors)


@dataclass(frozen=True)
class _FinishPacked:
    """Zeroes a packed result's padding, or makes all of it NaN if the sequences overlap."""

    launch: Launch
    boundaries: str  # the call's tensor that has those of the result's tokens
    parameter: str  # the kernel takes one more tensor under this name
    source: str  # which the call has under this one

    def __call__(self, result: Tensor, tensors: Tensors) -> None:
        words = result.view(result.shape[1], -1).view(torch.int64)
        self.launch(
            {"words": words, "boundaries": tensors[self.boundaries], self.parameter: tensors[self.source]}
        )


def head_access(work: Workload) -> HeadAccess:
    """Returns how kernels read this call's heads. They load 8-bit ones as narrower ones of q's dtype."""
    vector = _vector(work)
    return HeadAccess(
        reads_in_place=functools.partial(_reads_in_place, vector),
        readable=functools.partial(_readable, vector),
        cache_view=work.q.dtype if work.variant.float8 else None,
    )


def _vector(work: Workload) -> int:
    """Returns the multiple that head dimensions are padded to: a load of 8-bit or 16-bit elements."""
    return VECTOR_BYTES if work.variant.float8 else VECTOR_BYTES // 2


def _reads_in_place(vector: int, x: Tensor) -> bool:
    """Loads are whole aligned vectors, and TMA takes no stride of 0."""
    steps = [x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:-1])]
    is_aligned = x.shape[-1] % vector == 0 and all(step % VECTOR_BYTES == 0 for step in steps)
    return is_aligned and x.stride(-1) == 1 and 0 not in x.stride()


def _readable(vector: int, x: Tensor) -> Tensor:
    padding = -x.shape[-1] % vector
    if padding:
        x = F.pad(x, (0, padding))
    # The stride of a dimension of 1 is arbitrary, but the driver checks it.
    strides = [x.shape[-1] if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    x = x.as_strided(x.shape, strides)
    return x if _reads_in_place(vector, x) else x.clone(memory_format=torch.contiguous_format)
