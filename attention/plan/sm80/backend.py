"""The mma.sync `Backend`, which any GPU can run. Each task is a block of its own."""

import math
from dataclasses import dataclass

from attention.calls import Backward, Differentiation, Hvp, KeySelection
from attention.kernels.gpu.specs import CudaSpec
from attention.kernels.sm80.specs import KeySumsScalars, MmaBackwardScalars
from attention.kernels.specs import Goal, Workers
from attention.kernels.variant import Variant
from attention.plan.decode import DecodePlan
from attention.plan.gpu import attending, gradients
from attention.plan.gpu.ordering import forward_scalars
from attention.plan.gpu.platform import GpuPlatform, head_access
from attention.plan.gpu.summed_gradients import SummedGradients
from attention.plan.gpu.tiles import Candidates, choose_kernel
from attention.plan.launches import JVP_RESULTS, WEIGHTS_TENSORS, Inputs, LaunchOnInputs, bind_attention
from attention.plan.protocols import DecodeRequest, Differentiate, Division, KeyScorer, Program
from attention.plan.sm80 import tiles
from attention.plan.sm80.key_scores import key_scorer
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.spec import Launch


@dataclass(frozen=True)
class MmaBackend:
    platform: GpuPlatform

    def serving(self, program: Program, variant: Variant, dims: Dims) -> "MmaBackend":
        return self

    def candidates(self, program: Program) -> Candidates[CudaSpec]:
        return tiles.CANDIDATES[program]

    def max_decoded(self, work: Workload) -> int:
        return attending.MAX_DECODED

    def forward(self, work: Workload, decoded: int) -> Launch:
        gpu = self.platform.target
        spec = choose_kernel(self.platform, Program.FORWARD, work, tiles.forward_candidates)
        launch = bind_attention(gpu, spec, work, forward_scalars(work, spec, decoded))
        return attending.forward(work, spec, launch)

    def decode(self, work: Workload, request: DecodeRequest) -> DecodePlan:
        gpu = self.platform.target
        spec = choose_kernel(self.platform, Program.DECODE, work, tiles.decode_candidates)
        splitting = attending.split_keys(self.platform, work, spec, request, self._splits_to_fill)
        launch = bind_attention(gpu, spec, work, splitting.grid, splitting.parts)
        return attending.decode(self.platform, work, spec, splitting, launch)

    def backward(self, work: Workload, call: Backward) -> tuple[Division, Differentiate]:
        if work.is_sparse:
            return self._with_key_sums(Program.BACKWARD, work, call, tiles.sparse_backward_candidates)
        gpu = self.platform.target
        spec = choose_kernel(self.platform, Program.BACKWARD, work, tiles.backward_candidates)
        division = gradients.divide(gpu, work, call, spec)
        launch = bind_attention(gpu, spec, work, division.workers, MmaBackwardScalars(call.has_all_keys))
        return division, gradients.gradients(self.platform, work, call, spec, division.copies, launch)

    def weights(self, work: Workload, goal: Goal, workers: Workers) -> Launch:
        gpu = self.platform.target
        spec = tiles.weights_kernel(gpu, work.variant, self.platform.padded_dims(work), goal)
        inputs = Inputs.of(work, head_access(work), (spec.queries, spec.keys), more=WEIGHTS_TENSORS[goal])
        return LaunchOnInputs(inputs, bind_attention(gpu, spec, work, workers))

    def jvp(self, work: Workload) -> Launch:
        spec = choose_kernel(self.platform, Program.JVP, work, tiles.jvp_candidates)
        launch = bind_attention(self.platform.target, spec, work, forward_scalars(work, spec, decoded=0))
        return attending.forward(work, spec, launch, JVP_RESULTS)

    def hvp(self, work: Workload, call: Hvp) -> tuple[Division, Differentiate]:
        return self._with_key_sums(Program.HVP, work, call, tiles.hvp_candidates)

    def key_scorer(self, work: Workload, call: KeySelection) -> KeyScorer:
        return key_scorer(self.platform, work, call)

    def _with_key_sums(
        self, program: Program, work: Workload, call: Differentiation, candidates: Candidates[CudaSpec]
    ) -> tuple[Division, Differentiate]:
        gpu = self.platform.target
        spec = choose_kernel(self.platform, program, work, candidates)
        division = gradients.divide(gpu, work, call, spec)
        launch = bind_attention(gpu, spec, work, division.workers, KeySumsScalars(division.copies))
        return division, SummedGradients.of(work, call, spec, division.copies, launch)

    def _splits_to_fill(self, tasks: int) -> int:
        """Returns the splits that give each SM a few blocks, and at most one split per SM."""
        sms = self.platform.target.processors
        return min(math.ceil(attending.DECODE_TASKS_PER_SM * sms / tasks), sms)
