"""The plan of the backward pass: how its tiles are divided among workers, and what they sum into."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attention.plan.common import Differentiate, Planner, summed
from attention.problem import recorded_shape
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Tensors


def backward(planner: Planner) -> Plan:
    """The plan returns dq, dk, dv, what is recorded, with a sink each query's delta, and `dcaptured`."""
    record, has_sink = planner.scalars["record"], "sink" in planner.tensors
    shape = recorded_shape(planner.problem, record)
    empty = shape, 1, _zero_gradients
    sizes, copies, differentiate = empty if planner.is_empty else _kernels(planner, record, shape)

    def run(tensors: Tensors) -> tuple[Tensor, ...]:
        lse, recorded = tensors["lse"], tensors["lse"].new_zeros(sizes)
        tensors |= {record: recorded} if record else {}
        if planner.needs_delta or has_sink or "dlse" in tensors:  # the kernels add O . dO to it
            tensors["delta"] = torch.zeros_like(tensors["shift"])
        if "dlse" in tensors:
            tensors["delta"].sub_(tensors["dlse"].masked_fill(lse == -math.inf, 0))
        sums = tensors["dcaptured"] = lse.new_zeros((copies, planner.learned_size), dtype=torch.float64)
        grads, delta = differentiate(tensors), tensors["delta"] if has_sink else lse.new_empty(0)
        return *grads, recorded.sum_to_size(shape), delta, summed(sums)

    return run


def _kernels(
    planner: Planner, record: str, shape: tuple[int, ...]
) -> tuple[Sequence[int], int, Differentiate]:
    """Also the shape in which the kernel records, and the copies of `dcaptured`. See its `Worker`."""
    spec, lengths, is_q = planner.spec("backward", record), planner.lengths, planner.outer_loop == "q"
    tile, longest = (spec.queries, lengths.max_seqlen_q) if is_q else (spec.keys, lengths.max_seqlen_k)
    # Workers loop until their sequence ends, so max_seqlen is only a hint, and a loose one costs little.
    average = math.prod(planner.tensors[planner.outer_loop].shape[:2]) / planner.batch
    batch, heads = planner.batch, planner.k.shape[2]
    splits, copies, sizes = max(math.ceil(min(longest, 16 * average) / tile), 1), 1, list(shape)
    most = planner.most_learned_copies() if planner.learned else 1
    if planner.is_deterministic():  # each split gets its own copy of the sums, so few are wanted
        if record:  # one worker takes all the sequences, or heads, that share the mask
            batch, heads = min(batch, shape[0]), min(heads, shape[1])
        if planner.learned:  # each worker has a copy
            heads = heads if heads <= most else 1
            batch = min(batch, most // heads)
            splits = min(splits, most // heads // batch)
        splits = copies = min(planner.deterministic_splits(batch * heads), splits, planner.most_copies)
        for axis, name, size in [(2, "q", spec.queries), (3, "k", spec.keys)] * bool(record):
            if shape[axis] == 1:  # broadcast within a tile: each place in it gets a sum of its own
                sizes[axis] = size * (splits if name == planner.outer_loop else 1)
    workers = dict(batch_workers=batch, head_workers=heads, splits=splits)
    return sizes, min(most, batch * heads * splits), planner.gradients(spec, workers, copies)


def _zero_gradients(tensors: Tensors) -> list[Tensor]:
    return [tensors[name].new_zeros(tensors[name].shape) for name in "qkv"]
