"""The CPU's backward and HVP: they loop over queries, so dK and dV are sums, with a copy per split."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention.calls import Backward, Differentiation
from attention.kernels.cpu.specs import CpuSpec, KeyChunk
from attention.plan.backward import divide_backward
from attention.plan.cpu import blocking
from attention.plan.cpu.platform import HEAD_ACCESS, TURNS, Threads, splits_to_balance
from attention.plan.launches import Inputs, bind_attention, query_outer_inputs
from attention.plan.protocols import Division
from attention.plan.results import Allocate, result_allocator, summed
from attention.plan.workload import Side, Workload
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import Cpu

_MAX_COPIES = 64  # of the sums of dK and dV
_MIN_SPARSE_COPIES = 4  # that sparse attention may have, however few its queries
_MIN_CHUNK_KEYS = 2048  # that are worth a pass over the queries
_MAX_SUMMED_KEYS = 2**15  # in all copies, unless the sequence is longer
_CHUNKS_PER_COPY = 4  # so that all the copies take a quarter of the memory of one for all the keys


class _Chunk(NamedTuple):
    keys: slice
    launch: Launch


@dataclass(frozen=True)
class CpuGradients:
    """Finds dq, dk and dv. With many copies of the sums, it takes the keys in chunks, to save memory."""

    inputs: Inputs
    new_dq: Allocate
    new_dk: Allocate
    new_dv: Allocate
    chunks: tuple[_Chunk, ...]
    chunk_keys: int
    copies: int
    sums_in_place: bool  # dk and dv are their own sums

    def __call__(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        if "delta" not in tensors:  # the kernel always adds to it
            tensors["delta"] = torch.zeros_like(tensors["shift"])
        inputs = self.inputs(tensors)
        q = tensors["q"]
        dq = inputs["dq"] = self.new_dq(q)
        dk = self.new_dk(q)
        dv = self.new_dv(q)
        if len(self.chunks) == 1:
            self._run(self.chunks[0].launch, inputs, dk, dv)
            return dq, dk, dv

        dq_sum = torch.zeros_like(dq, dtype=torch.float32)
        given_delta = inputs["delta"].clone()
        for keys, launch in self.chunks:
            inputs["delta"].copy_(given_delta)
            self._run(launch, inputs, dk[:, keys], dv[:, keys])
            # In pieces, because PyTorch first converts all of what it adds.
            for total, part in zip(
                dq_sum.split(self.chunk_keys, 1), dq.split(self.chunk_keys, 1), strict=True
            ):
                total += part
        return dq.copy_(dq_sum), dk, dv

    def _run(self, launch: Launch, inputs: Tensors, dk: Tensor, dv: Tensor) -> None:
        """Writes one chunk's rows of dk and dv, and its share of dq."""
        if self.sums_in_place:
            launch(inputs | {"dk_sums": dk.zero_()[None], "dv_sums": dv.zero_()[None]})
            return
        dk_sums = _new_sums(dk, self.copies)
        dv_sums = _new_sums(dv, self.copies)
        launch(inputs | {"dk_sums": dk_sums, "dv_sums": dv_sums})
        dk.copy_(summed(dk_sums)[..., : dk.shape[3]])
        del dk_sums  # before the other sum takes memory
        dv.copy_(summed(dv_sums)[..., : dv.shape[3]])


def divide(work: Workload, call: Differentiation, spec: CpuSpec) -> Division:
    """The CPU's backward is always deterministic."""
    threads = torch.get_num_threads()
    max_copies = _MAX_COPIES
    if work.is_sparse:  # its keys cannot be taken in chunks, so the copies get about the memory of q and dq
        max_copies = min(max(work.q.numel() // work.k.numel(), _MIN_SPARSE_COPIES), max_copies)
    return divide_backward(
        work,
        call,
        spec,
        outer=Side.QUERIES,
        max_learned_copies=TURNS * threads,
        deterministic_splits=lambda tasks: min(splits_to_balance(tasks, threads), max_copies),
    )


def gradients(
    cpu: Cpu, work: Workload, call: Differentiation, spec: CpuSpec, division: Division
) -> CpuGradients:
    keys = work.k.shape[1]
    # A chunk could start inside a block mask's block.
    takes_chunks = not (work.is_packed or work.has_blocks or work.is_sparse)
    chunk_keys = keys_per_chunk(keys, division.copies) if takes_chunks else keys
    workers = division.workers
    scalars = (
        workers,
        blocking.backward_blocking(work, spec, workers.splits),
        Threads.for_tasks(workers.total),
    )
    has_all_keys = isinstance(call, Backward) and call.has_all_keys and chunk_keys == keys
    chunks = []
    for first in range(0, keys, chunk_keys):
        chunk = KeyChunk(has_all_keys=has_all_keys, first_key=first, stop_key=first + chunk_keys)
        launch = bind_attention(cpu, spec, work, chunk, *scalars)
        chunks.append(_Chunk(slice(chunk.first_key, chunk.stop_key), launch))

    inputs = query_outer_inputs(work, call, HEAD_ACCESS, (spec.queries, spec.keys))
    is_unpadded = all(blocking.in_whole_vectors(dim) == dim for dim in work.dims)
    are_like_sums = work.q.dtype == torch.float32 and is_unpadded and division.copies == 1
    return CpuGradients(
        inputs=inputs,
        new_dq=result_allocator(work, work.q.shape, work.q.dtype),
        new_dk=result_allocator(work, work.k.shape, work.k.dtype),
        new_dv=result_allocator(work, work.v.shape, work.v.dtype),
        chunks=tuple(chunks),
        chunk_keys=chunk_keys,
        copies=division.copies,
        # A few keys' rows stay in the cache wherever they lie.
        sums_in_place=are_like_sums and keys <= blocking.MIN_KEYS_PER_STEP,
    )


def keys_per_chunk(keys: int, copies: int) -> int:
    """Returns how many keys a launch takes, so that the `copies` of their sums need little memory."""
    if copies == 1:
        return keys
    min_keys = min(_MIN_CHUNK_KEYS, _MAX_SUMMED_KEYS // copies)
    return min(max(math.ceil(keys / (_CHUNKS_PER_COPY * copies)), min_keys), keys)


def _new_sums(like: Tensor, copies: int) -> Tensor:
    """Returns float32 zeros of `like`'s shape per copy. A head's rows lie together, for the cache's sake."""
    slots, rows, heads, dim = like.shape
    allocate = allocator((copies, slots, heads, rows, blocking.in_whole_vectors(dim)), torch.float32)
    return allocate(like).zero_().transpose(2, 3)
