"""The survey of the masks on the CPU, where one thread takes a whole cell."""

from typing import Any

from tilelang.cpu.language import Kernel

from attention.kernels.common.signature import survey_parameters
from attention.kernels.common.survey import Surveyors, survey_row, survey_tasks
from attention.kernels.cpu.signature import ON_CPU
from attention.kernels.cpu.specs import CpuSurvey
from attention.problem import CELL_KEYS, CELL_QUERIES
from fused_softmax.runtime.language.tracing import PrimFunc, program

_ONE_THREAD = Surveyors(groups=1, group=0, member=0, share=(CELL_QUERIES, CELL_KEYS), union=lambda own: own)


def survey(spec: CpuSurvey) -> PrimFunc:
    @program(survey_parameters(ON_CPU, spec.variant))
    def survey(args: Any) -> None:
        with Kernel(survey_tasks(args)) as task:
            survey_row(args, spec.variant, task, _ONE_THREAD)

    return survey
