"""Hopper's `Backend`. A kernel has at most one block per SM, and a tile scheduler hands out its tasks."""

import math
from dataclasses import dataclass

from torch import Tensor

from attention.calls import Backward, Hvp, KeySelection
from attention.kernels.gpu.specs import WIDEST_STRIP, BackwardRule, CudaSpec, ForwardRule
from attention.kernels.sm90.specs import HopperBackward, HopperBackwardScalars, HopperSpec, PersistentGrid
from attention.kernels.specs import Goal, Workers
from attention.kernels.variant import Variant
from attention.options import DWEIGHTS, UNBOUNDED
from attention.plan.decode import DecodePlan
from attention.plan.forward import max_forward_tasks
from attention.plan.gpu import attending, gradients
from attention.plan.gpu.ordering import DeviceSchedule, forward_scalars, l2_swizzle, schedule_allocator
from attention.plan.gpu.platform import GpuPlatform
from attention.plan.gpu.tiles import Candidates, GpuBackend, choose_kernel
from attention.plan.launches import Group, bind_attention
from attention.plan.protocols import DecodeRequest, Differentiate, Division, KeyScorer, NewSchedule, Program
from attention.plan.results import Allocate, Filled
from attention.plan.sm90 import tiles
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.spec import Launch, Tensors

_MIN_BUSY = 0.85  # the share of the SMs' time that decode should use


@dataclass(frozen=True)
class HopperBackend:
    platform: GpuPlatform
    fallback: GpuBackend

    def serving(self, program: Program, variant: Variant, dims: Dims) -> GpuBackend:
        """Hands on float32, the backward of sparse attention and of the weights, and some wide heads.

        A wide head's dK and dV would not fit the registers, with wgmma's 64 keys. Nor would its O, beside
        the warpgroup that widens an 8-bit cache.
        """
        lacks_registers = max(dims) > WIDEST_STRIP and (program is Program.BACKWARD or bool(variant.float8))
        is_bound_by_atomics = variant.is_sparse and program is Program.BACKWARD
        if variant.dtype == "float32" or lacks_registers or is_bound_by_atomics or variant.has(DWEIGHTS):
            return self.fallback.serving(program, variant, dims)
        return self

    def candidates(self, program: Program) -> Candidates[CudaSpec]:
        return tiles.CANDIDATES[program]

    def max_decoded(self, work: Workload) -> int:
        """The forward's two consumers leave no registers for the warps that widen 8-bit keys."""
        return UNBOUNDED if work.variant.float8 else attending.MAX_DECODED

    def forward(self, work: Workload, decoded: int) -> Launch:
        spec = choose_kernel(self.platform, Program.FORWARD, work, tiles.forward_candidates)
        tasks = max_forward_tasks(work, spec)
        launch = self._bind(spec, work, tasks, forward_scalars(work, spec, decoded))
        if spec.sorts_sequences:
            new_schedule = self._sorter(work, ForwardRule(decoded), work.q.shape[1], spec.queries)
        else:
            new_schedule = self._counter(tasks)
        return attending.forward(work, spec, _WithSchedule(new_schedule, launch))

    def decode(self, work: Workload, request: DecodeRequest) -> DecodePlan:
        spec = choose_kernel(self.platform, Program.DECODE, work, tiles.decode_candidates)
        splitting = attending.split_keys(self.platform, work, spec, request, self._splits_to_fill)
        tasks = splitting.grid.tasks
        launch = self._bind(spec, work, tasks, splitting.grid, splitting.parts)
        if not spec.sorts_sequences:  # otherwise the decode plan brings a schedule, which its merge needs too
            launch = _WithSchedule(self._counter(tasks), launch)
        return attending.decode(self.platform, work, spec, splitting, launch)

    def weights(self, work: Workload, goal: Goal, workers: Workers) -> Launch:
        return self.fallback.weights(work, goal, workers)

    def jvp(self, work: Workload) -> Launch:
        return self.fallback.jvp(work)

    def hvp(self, work: Workload, call: Hvp) -> tuple[Division, Differentiate]:
        return self.fallback.hvp(work, call)

    def key_scorer(self, work: Workload, call: KeySelection) -> KeyScorer:
        return self.fallback.key_scorer(work, call)

    def backward(self, work: Workload, call: Backward) -> tuple[Division, Differentiate]:
        gpu = self.platform.target
        spec = choose_kernel(self.platform, Program.BACKWARD, work, tiles.backward_candidates)
        division = gradients.divide(gpu, work, call, spec)
        workers = division.workers
        if spec.sorts_sequences:
            keys = work.k.shape[1]
            if not gradients.is_deterministic(work):  # the sort leaves no task empty, so each tile can be one
                workers = workers._replace(splits=math.ceil(keys / spec.keys))
            new_schedule = self._sorter(work, BackwardRule(max_tiles=workers.splits), keys, spec.keys)
        else:
            new_schedule = self._counter(workers.total)
        launch = self._bind(spec, work, workers.total, workers, _backward_scalars(work, spec, workers))
        launch = _WithSchedule(new_schedule, launch)
        return division, gradients.gradients(self.platform, work, call, spec, division.copies, launch)

    def _bind(self, spec: HopperSpec, work: Workload, tasks: int, *groups: Group) -> Launch:
        gpu = self.platform.target
        grid = PersistentGrid(blocks=min(tasks, gpu.processors), box_rows=_box_rows(work, spec))
        return bind_attention(gpu, spec, work, grid, *groups)

    def _sorter(self, work: Workload, rule: ForwardRule | BackwardRule, rows: int, tile: int) -> NewSchedule:
        """Returns the schedule of a packed batch whose outer loop takes `tile` of `rows` per task."""
        max_tasks = rows // tile + work.batch  # each sequence may end in a partial tile
        return DeviceSchedule.of(self.platform.target, work, rule, tile=tile, max_tasks=max_tasks)

    def _counter(self, tasks: int) -> NewSchedule:
        """Returns a schedule that has only the counter. With a block for every task, nothing reads it."""
        allocate = schedule_allocator(0)
        return _Counter(Filled(allocate) if tasks > self.platform.target.processors else allocate)

    def _splits_to_fill(self, tasks: int) -> int:
        """Returns the fewest splits whose waves are nearly full. One block keeps an SM's loads in flight."""
        sms = self.platform.target.processors
        for splits in range(1, sms):
            waves = math.ceil(tasks * splits / sms)
            if tasks * splits >= _MIN_BUSY * sms * waves:
                return splits
        return sms


@dataclass(frozen=True)
class _WithSchedule:
    """Gives each launch a tile scheduler's table of its own, because other launches may overlap it."""

    new_schedule: NewSchedule
    launch: Launch

    def __call__(self, tensors: Tensors) -> None:
        tensors["schedule"] = self.new_schedule(tensors)
        self.launch(tensors)


@dataclass(frozen=True)
class _Counter:
    allocate: Allocate

    def __call__(self, tensors: Tensors) -> Tensor:
        return self.allocate(tensors["q"])


def _box_rows(work: Workload, spec: HopperSpec) -> int:
    """Returns the max rows that a tile of keys always shares with a page, and with a block of named keys."""
    if work.lengths.cache_leftpad is not None:  # it shifts a tile by any number
        return 1
    runs = [spec.keys]
    if work.lengths.block_table is not None:
        runs.append(work.k.shape[1])
    if work.is_sparse:
        runs.append(work.problem.mask.block_size)
    return math.gcd(*runs)


def _backward_scalars(work: Workload, spec: HopperBackward, workers: Workers) -> HopperBackwardScalars:
    """The backward's inner loop is over the Q, dO and sums of dQ of all the heads in a group."""
    bytes_per_query = 2 * spec.dim + 2 * spec.value_dim + 4 * spec.dim
    bytes_per_head = max(work.lengths.max_seqlen_q, 1) * work.group * bytes_per_query
    heads = workers.head_workers
    if not spec.sorts_sequences:  # sorted sequences are swizzled one by one
        heads *= workers.batch_workers
    return HopperBackwardScalars(l2_swizzle=l2_swizzle(work, heads, bytes_per_head))
