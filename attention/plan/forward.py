"""The plans of the forward pass, for training and for inference."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from attention.kernels.gpu.specs import WIDEST_STRIP
from attention.options import UNBOUNDED
from attention.plan.append import append
from attention.plan.common import Allocate, Planner, pick, trimmed
from attention.plan.decode import decode
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES

_LATENT_STEP = 128  # two strips of whole swizzled lines


def forward(planner: Planner) -> Plan:
    """The plan returns out, the LSE, the shift and the normaliser."""
    rows = {"lse": -math.inf, "shift": 0, "normaliser": 0}
    return planner.checking_indices(_finding_latent(planner, lambda own: _attend(own, rows, 0, 0)))


def inference(planner: Planner) -> Plan:
    """The plan appends any new keys and values, and returns out and the LSE."""
    splits, decoded = planner.scalars["num_splits"], _most_decoded(planner)
    attend = _finding_latent(planner, lambda own: _attend(own, {"lse": -math.inf}, decoded, splits))
    if "new_k" not in planner.tensors:
        return planner.checking_indices(attend)
    write = append(planner)
    return planner.checking_indices(lambda tensors: attend(write(tensors)))


def _most_decoded(planner: Planner) -> int:
    """A sequence with up to so many queries goes to the decode kernel, and a longer one to the forward.

    Where no sequence should be longer, the decode kernel takes all, so `max_seqlen_q` stays only a hint.
    """
    if pick(planner.tensors, "blocks seed"):
        return 0
    is_split = planner.scalars["num_splits"] > 1 and not planner.is_packed
    if is_split or planner.always_decodes() or planner.lengths.max_seqlen_q <= planner.most_decoded:
        return UNBOUNDED
    return planner.most_decoded if planner.is_packed else 0


def _finding_latent(planner: Planner, plan: Callable[[Planner], Plan]) -> Plan:
    """Only the addresses tell whether v is the first columns of k."""
    k, v = planner.k, planner.v
    is_wide = k.shape[3] > WIDEST_STRIP and k.shape[3] >= v.shape[3] and v.shape[3] % _LATENT_STEP == 0
    if not (is_wide and k.stride() == v.stride() and planner.has_latent_kernels):
        return plan(planner)
    planned = functools.cache(lambda is_latent: plan(planner.as_latent() if is_latent else planner))
    return lambda tensors: planned(tensors["k"].data_ptr() == tensors["v"].data_ptr())(tensors)


def _attend(planner: Planner, rows: dict[str, float], decoded: int, splits: int) -> Plan:
    """The plan returns out, and the results in `rows`, which has their values for a query with no keys."""
    (slots, queries, heads, _), value_dim = planner.q.shape, planner.v.shape[3]
    new_rows = {
        name: planner.new_result((slots, heads, queries), torch.float32, x) for name, x in rows.items()
    }
    new_out = planner.new_tokens((slots, queries, heads, planner.dims[1]), "q", _given_out(planner))
    finish = planner.finisher("q", is_gradient=False)
    if planner.is_empty:
        kernels: list[Launch] = [_sinks_alone] * ("sink" in planner.tensors)
    else:
        kernels = [_forward_kernel(planner, decoded)] if decoded != UNBOUNDED else []
        kernels += [decode(planner, decoded, splits)] if decoded else []

    def run(tensors: Tensors) -> tuple[Tensor, ...]:
        out = tensors["out"] = new_out(tensors)
        results = []
        for name, new in new_rows.items():
            tensors[name] = new(tensors)
            results.append(tensors[name])
        for kernel in kernels:
            kernel(tensors)
        finish(out, tensors)
        return trimmed(out, value_dim), *results

    return run


def _forward_kernel(planner: Planner, decoded: int) -> Launch:
    spec, (slots, queries, heads, _) = planner.spec("forward"), planner.q.shape
    tiles = slots * math.ceil(queries / spec.queries) + planner.batch * planner.is_packed  # at most
    launch = planner.launcher(spec, heads * tiles, l2_swizzle=planner.forward_swizzle(), decoded=decoded)
    read, new_row = planner.reader(spec), allocator((slots, heads, queries), torch.float32)

    def run(tensors: Tensors) -> None:
        inputs = read(tensors)
        inputs["out"], inputs["lse"] = tensors["out"], tensors["lse"]
        for name in ("shift", "normaliser"):
            inputs[name] = tensors[name] if name in tensors else new_row(inputs["lse"])
        launch(inputs)

    return run


def _sinks_alone(tensors: Tensors) -> None:
    tensors["lse"].copy_(tensors["sink"][:, None])


def _given_out(planner: Planner) -> Allocate:
    """The caller's `out` if the kernels can write it, and otherwise a new tensor."""
    new = allocator((*planner.q.shape[:3], planner.dims[1]), planner.q.dtype)
    is_padded = planner.dims[1] != planner.v.shape[3]

    def choose(tensors: Tensors) -> Tensor:
        out = tensors.get("out")
        if out is None or is_padded or not out.is_contiguous() or out.data_ptr() % VECTOR_BYTES:
            return new(tensors["q"])
        memory = out.untyped_storage().data_ptr()
        if sum(x.untyped_storage().data_ptr() == memory for x in tensors.values()) > 1:
            return new(tensors["q"])
        torch.autograd.graph.increment_version(out)
        return out

    return choose
