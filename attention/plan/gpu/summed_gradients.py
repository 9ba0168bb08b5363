"""What goes around a kernel that writes dQ and adds to sums of dK and dV: the sparse backward, or the HVP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attention.calls import Differentiation
from attention.kernels.gpu.specs import CudaSpec
from attention.plan.gpu.platform import head_access
from attention.plan.launches import Inputs, query_outer_inputs
from attention.plan.results import Allocate, Filled, result_allocator, summed, trimmed
from attention.plan.workload import Dims, Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors


@dataclass(frozen=True)
class SummedGradients:
    """Runs the kernel, and returns dq, dk and dv."""

    inputs: Inputs
    launch: Launch
    new_dq: Allocate
    new_dk_sums: Allocate
    new_dv_sums: Allocate
    dims: Dims  # without their padding

    @classmethod
    def of(
        cls, work: Workload, call: Differentiation, spec: CudaSpec, copies: int, launch: Launch
    ) -> "SummedGradients":
        """Gives a bound kernel its tensors, with so many `copies` of the sums."""
        inputs = query_outer_inputs(work, call, head_access(work), (spec.queries, spec.keys))
        rows = copies, *work.k.shape[:3]
        return cls(
            inputs=inputs,
            launch=launch,
            new_dq=result_allocator(work, (*work.q.shape[:3], spec.dim), work.q.dtype),
            new_dk_sums=Filled(allocator((*rows, spec.dim), torch.float32)),
            new_dv_sums=Filled(allocator((*rows, spec.value_dim), torch.float32)),
            dims=work.dims,
        )

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        if "delta" not in tensors:  # the kernel always adds to it
            tensors["delta"] = torch.zeros_like(tensors["shift"])
        q = tensors["q"]
        inputs = self.inputs(tensors)
        dq = inputs["dq"] = self.new_dq(q)
        dk_sums, dv_sums = self.new_dk_sums(q), self.new_dv_sums(q)
        self.launch(inputs | {"dk_sums": dk_sums.flatten(0, 3), "dv_sums": dv_sums.flatten(0, 3)})
        dim, value_dim = self.dims
        dk, dv = summed(dk_sums).to(q.dtype), summed(dv_sums).to(q.dtype)
        return trimmed(dq, dim), trimmed(dk, dim), trimmed(dv, value_dim)
