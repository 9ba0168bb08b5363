"""What goes around any GPU back end's forward and decode kernels."""

from collections.abc import Callable

from attention.kernels.gpu.specs import CudaSpec
from attention.plan.decode import DecodePlan, Splitting, decode_plan, split_dense, split_packed
from attention.plan.gpu.ordering import DeviceSchedule
from attention.plan.gpu.platform import GpuPlatform, head_access
from attention.plan.launches import FORWARD_RESULTS, Inputs, LaunchOnInputs
from attention.plan.protocols import DecodeRequest
from attention.plan.workload import Workload
from fused_softmax.runtime.spec import Launch

MAX_DECODED = 32  # up to so many queries, the decode kernel beats the forward one
DECODE_TASKS_PER_SM = 4  # to keep enough loads in flight


def forward(
    work: Workload, spec: CudaSpec, launch: Launch, results: tuple[str, ...] = FORWARD_RESULTS
) -> Launch:
    """Gives a bound forward or JVP kernel its tensors."""
    inputs = Inputs.of(work, head_access(work), (spec.queries, spec.keys), more=results)
    return LaunchOnInputs(inputs, launch)


def split_keys(
    platform: GpuPlatform,
    work: Workload,
    spec: CudaSpec,
    request: DecodeRequest,
    splits_to_fill: Callable[[int], int],
) -> Splitting:
    """Divides a batch into decode tasks. `splits_to_fill` is as `split_dense` takes it."""
    if not work.is_packed:
        return split_dense(platform, work, spec, request.num_splits, splits_to_fill)
    tasks = DECODE_TASKS_PER_SM * platform.target.processors
    return split_packed(platform, work, spec, request, splittable=MAX_DECODED, tasks_to_fill=tasks)


def decode(
    platform: GpuPlatform, work: Workload, spec: CudaSpec, splitting: Splitting, launch: Launch
) -> DecodePlan:
    """Gives a bound decode kernel its tensors, a packed batch's schedule, and its merge."""
    new_schedule = None
    if splitting.rule is not None:
        new_schedule = DeviceSchedule.of(
            platform.target, work, splitting.rule, tile=spec.queries, max_tasks=splitting.grid.tasks
        )
    return decode_plan(
        platform,
        work,
        splitting,
        spec=spec,
        access=head_access(work),
        new_schedule=new_schedule,
        launch=launch,
    )
