"""The survey of a `mask_mod` on a GPU. A warp takes a cell, and each of its threads 8 queries by 8 keys."""

from typing import Any

import tilelang.language as T

from attention.kernels.common.signature import survey_parameters
from attention.kernels.common.survey import Surveyors, survey_row, survey_tasks
from attention.kernels.gpu.signature import ON_GPU
from attention.kernels.gpu.specs import CudaSurvey
from fused_softmax.blocks.collectives import all_reduce
from fused_softmax.blocks.lanes import WARP, lane
from fused_softmax.blocks.scalars import quotient
from fused_softmax.blocks.states import States
from fused_softmax.runtime.language.kernel import gpu_program
from fused_softmax.runtime.language.tracing import Expr, PrimFunc

_WARPS = 8


def survey(spec: CudaSurvey) -> PrimFunc:
    @gpu_program(survey_parameters(ON_GPU, spec.variant))
    def survey(args: Any) -> None:
        with T.Kernel(survey_tasks(args), threads=_WARPS * WARP) as block:
            survey_row(args, spec.variant, block, _warps())

    return survey


def _warps() -> Surveyors:
    warp = quotient(T.get_thread_binding(), WARP)
    return Surveyors(groups=_WARPS, group=warp, member=lane(), share=(8, 8), union=_warp_union)


def _warp_union(flags: Expr) -> Expr:
    states = States.filled((flags,), 1)
    all_reduce(states, lambda a, b: (a[0] | b[0],), WARP)
    return states[0][0]
