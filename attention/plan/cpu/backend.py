"""The CPU's `Backend`."""

from dataclasses import dataclass

from attention.calls import Backward, Hvp, KeySelection
from attention.kernels.cpu.specs import (
    CpuBackward,
    CpuDecode,
    CpuForward,
    CpuHvp,
    CpuJvp,
    CpuPanelDecode,
    CpuSpec,
    CpuWeights,
)
from attention.kernels.specs import ForwardScalars, Goal, Workers
from attention.kernels.variant import Variant
from attention.plan.cpu import blocking, gradients
from attention.plan.cpu.key_scores import key_scorer
from attention.plan.cpu.platform import HEAD_ACCESS, CpuPlatform, Threads
from attention.plan.cpu.splitting import MAX_DECODED, HostSchedule, split_keys
from attention.plan.decode import DecodePlan, decode_plan
from attention.plan.forward import max_forward_tasks
from attention.plan.launches import (
    FORWARD_RESULTS,
    JVP_RESULTS,
    WEIGHTS_TENSORS,
    Group,
    Inputs,
    LaunchOnInputs,
    bind_attention,
)
from attention.plan.protocols import DecodeRequest, Differentiate, Division, KeyScorer, Program
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.spec import Launch, Tensors

_QUERIES = 64  # in a tile of the forward and the backward
_DECODE_ROWS = 32
_MAX_KEYS = 256  # per step
_MIN_PANEL_HEADS = 16  # to a KV head, from which sparse attention gains by packing its keys


@dataclass(frozen=True)
class CpuBackend:
    platform: CpuPlatform

    def serving(self, program: Program, variant: Variant, dims: Dims) -> "CpuBackend":
        return self

    def max_decoded(self, work: Workload) -> int:
        return MAX_DECODED

    def forward(self, work: Workload, decoded: int) -> Launch:
        spec = CpuForward(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work))
        return self._over_query_tiles(spec, work, decoded, FORWARD_RESULTS)

    def jvp(self, work: Workload) -> Launch:
        spec = CpuJvp(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work))
        return self._over_query_tiles(spec, work, 0, JVP_RESULTS)

    def _over_query_tiles(
        self, spec: CpuSpec, work: Workload, decoded: int, results: tuple[str, ...]
    ) -> Launch:
        launch = self._bind(
            spec,
            work,
            ForwardScalars(l2_swizzle=1, decoded=decoded),
            blocking.forward_blocking(work, spec),
            Threads.for_tasks(max_forward_tasks(work, spec)),
        )
        inputs = Inputs.of(work, HEAD_ACCESS, (spec.queries, spec.keys), more=results)
        return LaunchOnInputs(inputs, launch)

    def decode(self, work: Workload, request: DecodeRequest) -> DecodePlan:
        spec: CpuSpec
        blocks: tuple[Group, ...] = ()
        if work.is_sparse and work.group >= _MIN_PANEL_HEADS:
            spec = CpuPanelDecode(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work))
            blocks = (blocking.panel_decode_blocking(work, spec),)
        else:
            spec = CpuDecode(work.variant, _DECODE_ROWS, _MAX_KEYS, self._instructions(work))
        splitting, tasks = split_keys(self.platform, work, spec, request)
        return decode_plan(
            self.platform,
            work,
            splitting,
            spec=spec,
            access=HEAD_ACCESS,
            new_schedule=None if splitting.rule is None else HostSchedule.of(work, spec, splitting.rule),
            launch=self._bind(spec, work, splitting.grid, splitting.parts, *blocks, Threads.for_tasks(tasks)),
        )

    def backward(self, work: Workload, call: Backward) -> tuple[Division, Differentiate]:
        spec = CpuBackward(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work))
        division = gradients.divide(work, call, spec)
        return division, gradients.gradients(self.platform.target, work, call, spec, division)

    def weights(self, work: Workload, goal: Goal, workers: Workers) -> Launch:
        spec = CpuWeights(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work), goal)
        blocks = blocking.weights_blocking(work, spec)
        launch = self._bind(spec, work, workers, blocks, Threads.for_tasks(workers.total))
        inputs = Inputs.of(work, HEAD_ACCESS, (spec.queries, spec.keys), more=WEIGHTS_TENSORS[goal])
        return LaunchOnInputs(inputs, launch)

    def hvp(self, work: Workload, call: Hvp) -> tuple[Division, Differentiate]:
        spec = CpuHvp(work.variant, _QUERIES, _MAX_KEYS, self._instructions(work))
        division = gradients.divide(work, call, spec)
        return division, gradients.gradients(self.platform.target, work, call, spec, division)

    def key_scorer(self, work: Workload, call: KeySelection) -> KeyScorer:
        return key_scorer(self.platform.target, work, call)

    def _instructions(self, work: Workload) -> str:
        return self.platform.target.matmul_instructions(work.q.dtype)

    def _bind(self, spec: CpuSpec, work: Workload, *groups: Group) -> Launch:
        """Binds the forward, the decode or the weights kernel."""
        cpu = self.platform.target
        launch = bind_attention(cpu, spec, work, *groups)
        if not spec.variant.has_mods:
            return launch
        return _CheckingMods(
            launch=launch,
            launch_without_nan=bind_attention(cpu, spec, work, *groups, out_of_bounds_score=0.0),
            captured_shapes=tuple(tuple(x.shape) for x in work.problem.score.captured),
        )


@dataclass(frozen=True)
class _CheckingMods:
    """Raises if a mod indexes out of bounds. That gives a NaN, which a second run tells from others."""

    launch: Launch
    launch_without_nan: Launch
    captured_shapes: tuple[tuple[int, ...], ...]

    def __call__(self, tensors: Tensors) -> None:
        self.launch(tensors)
        nans = _nan_lses(tensors)
        if not nans:
            return
        self.launch_without_nan(tensors)
        if _nan_lses(tensors) < nans:
            shapes = ", ".join(map(str, self.captured_shapes))
            raise IndexError(
                f"score_mod or mask_mod indexes outside a captured tensor ({shapes}) or divides an "
                "integer by 0: clamp the index or the divisor, or mask those places"
            )


def _nan_lses(tensors: Tensors) -> int:
    """Counts the NaNs among the LSEs, and in decode among the splits' statistics."""
    return sum(int(tensors[name].isnan().sum()) for name in ("lse", "lses") if name in tensors)
