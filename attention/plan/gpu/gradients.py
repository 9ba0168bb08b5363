"""What goes around any GPU back end's backward kernel, whose outer loop is over keys.

preprocess       finds each query's totals, and zeroes dQ's sums
backward kernel  writes dK and dV, and adds to dQ's sums
postprocess      turns the sums into dQ
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention.calls import Backward, Differentiation
from attention.kernels.gpu.specs import BackwardSpec, CudaSpec, Postprocess, Preprocess
from attention.plan.backward import divide_backward
from attention.plan.gpu.platform import GpuPlatform, head_access
from attention.plan.launches import Inputs, bind_groups
from attention.plan.protocols import Division, Finish
from attention.plan.results import Allocate, Filled, must_start_as_zeros, trimmed
from attention.plan.workload import Dims, Side, Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name
from fused_softmax.runtime.targets import Gpu

_SLAB_QUERIES = 16  # the rows in a piece of `dq_sums`
_MAX_COPIES = 16  # of the sums, in a deterministic pass
_DETERMINISTIC_WORKERS_PER_SM = 2


class SavedForBackward(NamedTuple):
    """What the preprocess reads of each query."""

    out: Tensor
    dout: Tensor
    lse: Tensor
    shift: Tensor
    normaliser: Tensor
    delta: Tensor  # -dLSE, to which it adds O . dO


class _Workspace(NamedTuple):
    """The workspace of kernels/gpu/workspace.py, and the kernels that prepare it and read it out."""

    new_totals: Allocate
    new_dq_sums: Allocate
    lengths: tuple[str, ...]  # the tensors that say where a sequence's part of it is
    preprocess: Launch
    postprocess: Launch


@dataclass(frozen=True)
class GpuGradients:
    """Runs the backward's three kernels, and returns dq, dk and dv."""

    inputs: Inputs
    workspace: _Workspace
    launch: Launch
    new_dq: Allocate
    new_dk: Allocate
    new_dv: Allocate
    finish_dq: Finish | None
    finish_dk: Finish | None
    finish_dv: Finish | None  # a launch keeps its first shapes, and dv's need not be dk's
    dims: Dims  # without their padding

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        q = tensors["q"]
        inputs = self.inputs(tensors)
        dq = self.new_dq(q)
        dk = inputs["dk"] = self.new_dk(q)
        dv = inputs["dv"] = self.new_dv(q)
        saved = SavedForBackward(
            out=inputs.pop("out"),
            dout=inputs["dout"],
            lse=tensors["lse"],
            shift=tensors["shift"],
            normaliser=tensors["normaliser"],
            delta=tensors.get("delta", tensors["lse"]),  # an unused delta still needs a tensor
        )
        workspace = {"totals": self.workspace.new_totals(q), "dq_sums": self.workspace.new_dq_sums(q)}
        for name in self.workspace.lengths:
            workspace[name] = tensors[name]

        self.workspace.preprocess(saved._asdict() | workspace)
        self.launch(inputs | workspace)
        self.workspace.postprocess(workspace | {"dq": dq})

        for finish, gradient in ((self.finish_dq, dq), (self.finish_dk, dk), (self.finish_dv, dv)):
            if finish is not None:
                finish(gradient, tensors)
        dim, value_dim = self.dims
        return trimmed(dq, dim), trimmed(dk, dim), trimmed(dv, value_dim)


def is_deterministic(work: Workload) -> bool:
    return work.problem.deterministic or torch.are_deterministic_algorithms_enabled()


def divide(gpu: Gpu, work: Workload, call: Differentiation, spec: CudaSpec) -> Division:
    """Divides the tiles of the kernel's outer loop among blocks: keys, or else queries."""
    if call.learned and is_deterministic(work):
        raise NotImplementedError(
            "on a GPU, the gradient of alibi_slopes, or of a tensor that score_mod captures, is not "
            "deterministic: learn the bias through attn_mask, or do not ask for determinism"
        )

    def splits_to_fill(workers: int) -> int:
        return min(math.ceil(_DETERMINISTIC_WORKERS_PER_SM * gpu.processors / workers), _MAX_COPIES)

    return divide_backward(
        work,
        call,
        spec,
        outer=Side.KEYS if isinstance(spec, BackwardSpec) else Side.QUERIES,
        max_learned_copies=gpu.processors,  # on a GPU, copies only reduce the contention of atomic additions
        deterministic_splits=splits_to_fill if is_deterministic(work) else None,
    )


def gradients(
    platform: GpuPlatform, work: Workload, call: Backward, spec: BackwardSpec, copies: int, launch: Launch
) -> GpuGradients:
    """Gives a bound backward kernel its tensors, and a workspace with so many `copies` of dQ's sums."""
    finish_dq = platform.gradient_finisher(work, Side.QUERIES)
    finish_dk = platform.gradient_finisher(work, Side.KEYS)
    zeroes_dq = must_start_as_zeros(work, Side.QUERIES, finish_dq)
    # With `cache_seqlens`, no tile has the keys past a sequence's end.
    zeroes_dkv = must_start_as_zeros(work, Side.KEYS, finish_dk) or work.lengths.cache_seqlens is not None
    inputs = Inputs.of(
        work,
        head_access(work),
        (spec.queries, spec.keys),
        outer=Side.KEYS,
        more=("shift",),
        more_heads={"out": call.out, "dout": call.dout},
    )
    return GpuGradients(
        inputs=inputs,
        workspace=_workspace(platform.target, work, call, spec, copies),
        launch=launch,
        new_dq=_gradient_allocator(work.q, spec.dim, zeroes_dq),
        new_dk=_gradient_allocator(work.k, spec.dim, zeroes_dkv),
        new_dv=_gradient_allocator(work.v, spec.value_dim, zeroes_dkv),
        finish_dq=finish_dq,
        finish_dk=finish_dk,
        finish_dv=platform.gradient_finisher(work, Side.KEYS),
        dims=work.dims,
    )


def _gradient_allocator(x: Tensor, padded_dim: int, zeroes: bool) -> Allocate:
    allocate = allocator((*x.shape[:3], padded_dim), x.dtype)
    return Filled(allocate) if zeroes else allocate


def _workspace(gpu: Gpu, work: Workload, call: Backward, spec: BackwardSpec, copies: int) -> _Workspace:
    slots, _, heads, _ = work.q.shape
    totals_shape = slots, heads, _pieces(work, spec.queries), len(spec.totals) * spec.queries
    sums_shape = copies, slots, heads, _pieces(work, _SLAB_QUERIES), _SLAB_QUERIES * spec.dim
    dtype = dtype_name(work.q.dtype)
    lengths = tuple(name for name in ("cu_seqlens_q", "seqused_q") if name in work.length_tensors)
    preprocess = Preprocess(dtype, spec.dim, spec.queries, lengths, spec.value_dim, spec.totals)
    postprocess = Postprocess(dtype, spec.dim, spec.queries, lengths, spec.dq_vector)
    return _Workspace(
        new_totals=allocator(totals_shape, torch.float32),
        new_dq_sums=allocator(sums_shape, torch.float32),
        lengths=lengths,
        preprocess=bind_groups(gpu, preprocess, has_delta=int(call.has_delta)),
        postprocess=bind_groups(gpu, postprocess, scale=work.problem.score.scale),
    )


def _pieces(work: Workload, queries: int) -> int:
    """Returns how many pieces of so many queries a slot of q takes. Each packed sequence starts a new one."""
    rows = work.q.shape[1]
    return rows // queries + work.batch if work.is_packed else math.ceil(rows / queries)
