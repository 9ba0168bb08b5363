"""The backward pass, which recomputes the weights tile by tile."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from attention.kernels import specs
from attention.kernels.specs import CpuSpec, CudaSpec, HopperBackward
from attention.plan import fitting, hopper, planning
from attention.plan.block_sparse import block_lists_of
from attention.plan.forward import Attended
from attention.problem import Problem, batch_size, is_banded
from fused_softmax.runtime.launching import run
from fused_softmax.runtime.pages import on_huge_pages
from fused_softmax.runtime.targets import Cpu, Target, threads_for

_CPU_VECTOR = 16  # floats in the widest


class Gradients(NamedTuple):
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    recorded: torch.Tensor  # float32; see `backward`
    delta: torch.Tensor  # out . dout - dlse, for each query; empty without a sink


def backward(
    problem: Problem, saved: Attended, dout: torch.Tensor, dlse: torch.Tensor | None, record: str
) -> Gradients:
    """`record` is "", or what else to return for each score: "dmask" or the signed "probabilities"."""
    q, target = problem.q, fitting.target_for(problem.q)
    shape = recorded_shape(problem, record)
    if fitting.is_empty(problem):
        dq, dk, dv = (x.new_zeros(x.shape) for x in problem[:3])
        return Gradients(
            dq, dk, dv, q.new_zeros(shape, dtype=torch.float32), _sinks_delta(problem, _delta(saved, dlse))
        )

    arguments = fitting.scalars_of(problem) | fitting.tensors_of(problem, target)
    arguments |= saved._asdict() | {
        "out": fitting.readable(saved.out, target),
        "dout": fitting.readable(dout, target),
    }
    variant = fitting.variant_of(problem, **({record: saved.lse} if record else {}))
    spec = planning.backward(variant, fitting.head_dims(problem, target), target, is_banded(problem))
    if dlse is not None or problem.sink is not None or not isinstance(spec, HopperBackward):
        arguments["delta"] = _delta(saved, dlse)
    exclusive = (
        isinstance(target, Cpu) or problem.deterministic or torch.are_deterministic_algorithms_enabled()
    )
    workers = _workers(problem, spec, target, exclusive, shape if record else None)

    # Where a mask is broadcast within a tile, each place in the tiles at work gets a sum of its own.
    sizes = list(shape)
    if record and exclusive:
        resident = 2 if isinstance(target, Cpu) else 3
        for axis, tile in ((2, spec.queries), (3, spec.keys)):
            sizes[axis] = (
                tile * (workers.splits if axis == resident else 1) if shape[axis] == 1 else shape[axis]
            )
    recorded = q.new_zeros(sizes, dtype=torch.float32)

    arguments |= {**dataclasses.asdict(workers), record: recorded, "threads": threads_for(workers.count)}
    arguments["block_lists"] = block_lists_of(problem, spec)
    run_on = _run_on_cpu if isinstance(target, Cpu) else _run_on_gpu
    dq, dk, dv = run_on(problem, spec, target, arguments, workers.splits if exclusive else 1)
    return Gradients(
        dq, dk, dv, recorded.sum_to_size(shape), _sinks_delta(problem, arguments.get("delta", saved.lse))
    )


def recorded_shape(problem: Problem, record: str) -> tuple[int, ...]:
    if record == "probabilities":
        return batch_size(problem), problem.q.shape[2], problem.max_seqlen_q, problem.max_seqlen_k
    return tuple(problem.attn_mask.shape) if record and problem.attn_mask is not None else (0,)


def _delta(saved: Attended, dlse: torch.Tensor | None) -> torch.Tensor:
    """The kernels add out . dout to it."""
    delta = torch.zeros_like(saved.shift)
    return delta if dlse is None else delta.sub_(dlse.masked_fill(saved.lse == -math.inf, 0))


def _sinks_delta(problem: Problem, delta: torch.Tensor) -> torch.Tensor:
    return delta.new_empty(0) if problem.sink is None else delta


def _workers(
    problem: Problem,
    spec: CpuSpec | CudaSpec,
    target: Target,
    exclusive: bool,
    recorded: tuple[int, ...] | None,
) -> planning.Workers:
    batch, kv_heads = batch_size(problem), problem.k.shape[2]
    on_cpu = isinstance(target, Cpu)
    staying, longest, tile = (
        (problem.q, problem.max_seqlen_q, spec.queries)
        if on_cpu
        else (problem.k, problem.max_seqlen_k, spec.keys)
    )
    # Workers loop until their sequence ends, so max_seqlen is only a hint, and a loose one costs little.
    average = staying.shape[0] * staying.shape[1] / batch
    tiles = max(math.ceil(min(longest, 16 * average) / tile), 1)
    if not exclusive:
        is_exact = isinstance(spec, HopperBackward) and spec.sorts_sequences  # no task is empty
        return planning.Workers(batch, kv_heads, math.ceil(staying.shape[1] / tile) if is_exact else tiles)
    if recorded:  # one worker takes all the sequences, or heads, that share the mask
        batch, kv_heads = min(batch, recorded[0]), min(kv_heads, recorded[1])
    return planning.exclusive_workers(batch, kv_heads, tiles, torch.get_num_threads(), target)


def _run_on_cpu(
    problem: Problem, spec: Any, target: Target, arguments: dict[str, Any], copies: int
) -> list[torch.Tensor]:
    keys = problem.k.shape[1]
    in_sequence = problem.cu_seqlens_k is None and problem.blocks is None  # a key's row is its position
    stretch = planning.keys_at_once(keys, copies) if in_sequence else keys
    dq, dk, dv = (fitting.new_result(problem, x.shape, x.dtype) for x in problem[:3])

    def run_stretch(first: int, more: dict[str, Any]) -> None:
        parts = {"dk_sums": dk[:, first : first + stretch], "dv_sums": dv[:, first : first + stretch]}
        sums = {name: _new_sums(part, copies) for name, part in parts.items()}
        run(
            target,
            spec,
            arguments | sums | more | {"dq": dq, "first_key": first, "stop_key": first + stretch},
        )
        for name, part in parts.items():
            part.copy_(_total(sums.pop(name))[..., : part.shape[3]])

    if stretch == keys:
        run_stretch(0, {})
        return [dq, dk, dv]
    dq_sum, delta = torch.zeros_like(dq, dtype=torch.float32), arguments["delta"].clone()
    for first in range(0, keys, stretch):
        run_stretch(first, {"has_all_keys": False, "delta": arguments["delta"].copy_(delta)})
        for total, part in zip(dq_sum.split(stretch, 1), dq.split(stretch, 1), strict=True):
            total += part  # in pieces, because PyTorch first converts all of `part`
    return [dq.copy_(dq_sum), dk, dv]


def _new_sums(like: torch.Tensor, copies: int) -> torch.Tensor:
    slots, rows, heads, dim = like.shape  # a head's rows are kept together, for the cache's sake
    sums = like.new_empty((copies, slots, heads, rows, dim + -dim % _CPU_VECTOR), dtype=torch.float32)
    return on_huge_pages(sums).zero_().transpose(2, 3)


def _run_on_gpu(
    problem: Problem, spec: Any, target: Target, arguments: dict[str, Any], copies: int
) -> list[torch.Tensor]:
    dk, dv = (fitting.new_rows(problem, arguments[name].shape, problem.cu_seqlens_k, target) for name in "kv")
    if problem.cache_seqlens is not None:  # no tile has the keys past a sequence's end
        dk, dv = dk.zero_(), dv.zero_()
    run_kernels = hopper.run_backward if isinstance(spec, HopperBackward) else _run_portable
    dq = run_kernels(problem, spec, target, {**arguments, "dk": dk, "dv": dv}, copies)
    return [fitting.trimmed(grad, x.shape[3]) for grad, x in zip((dq, dk, dv), problem[:3], strict=True)]


def _run_portable(
    problem: Problem, spec: Any, target: Any, arguments: dict[str, Any], copies: int
) -> torch.Tensor:
    slots, queries, heads, _ = problem.q.shape
    totals = problem.q.new_empty((slots, heads, queries, specs.TOTALS), dtype=torch.float32)
    arguments = {**arguments, "totals": totals.transpose(1, 2)}
    run(target, specs.CudaPreprocess(spec.variant.dtype, specs.tile_width(spec.value_dim)), arguments)
    dq_sums = problem.q.new_zeros((copies, *arguments["q"].shape), dtype=torch.float32)
    run(target, spec, {**arguments, "dq_sums": dq_sums})
    total = _total(dq_sums)[..., : problem.q.shape[3]]
    return torch.mul(total, problem.scale, out=problem.q.new_empty(problem.q.shape))


def _total(sums: torch.Tensor) -> torch.Tensor:
    return sums[0] if len(sums) == 1 else sums.sum(0)
