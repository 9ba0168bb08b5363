"""The step of a plan that writes new tokens into a KV cache."""

import math
from dataclasses import dataclass

import torch

from attention.calls import Append
from attention.kernels.specs import AppendScalars
from attention.kernels.variant import Variant, tensor_types
from attention.plan.overlap import check_distinct_elements
from attention.plan.protocols import Platform
from attention.plan.results import Allocate
from attention.plan.shared_caches import SharedCacheGuard
from attention.plan.workload import Workload
from attention.problem import FLOAT8, is_banded
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name


@dataclass(frozen=True)
class AppendStep:
    """Writes into k and v. Returns the tensors to attend with: with rotary, q is a rotated copy."""

    guard: SharedCacheGuard | None  # None if only queries are rotated
    names: tuple[str, ...]  # of the kernel's tensors
    as_bits: tuple[str, ...]  # those of them that are 8-bit floats
    new_q: Allocate | None  # None without rotary
    launch: Launch

    def __call__(self, tensors: Tensors) -> Tensors:
        if self.guard is not None:
            tensors = self.guard(tensors)
        inputs = {}
        for name in self.names:  # quicker than a comprehension
            inputs[name] = tensors[name]
        if self.new_q is not None:
            inputs["q"] = tensors["q"]
            inputs["rotated_q"] = self.new_q(tensors["q"])
            tensors = tensors | {"q": inputs["rotated_q"]}
        torch.autograd.graph.increment_version((inputs["k"], inputs["v"]))
        for name in self.as_bits:
            inputs[name] = inputs[name].view(torch.uint8)
        self.launch(inputs)
        return tensors


def append_step(platform: Platform, work: Workload, append: Append) -> AppendStep | None:
    """Returns None if there is nothing to append or to rotate."""
    check_distinct_elements("k_cache", work.k)
    check_distinct_elements("v_cache", work.v)
    q, new_k = work.q, append.new_k
    rotates = append.cos is not None
    quantises = new_k.dtype != work.k.dtype
    tokens = math.prod(new_k.shape[:2])
    elements = new_k.numel()
    if rotates:
        tokens = max(tokens, math.prod(q.shape[:2]))
        elements += q.numel()
    if 0 in (tokens, work.batch, work.k.numel(), work.capacity):
        return None

    optional = _optional_tensors(work, append, quantises)
    variant = Variant(dtype_name(q.dtype), tensor_types(optional), float8=work.variant.float8)
    # Without a band, flash-attn rotates all the queries to the first new key's position.
    scalars = AppendScalars(tokens=tokens, query_step=1 if is_banded(work.problem.mask) else 0)
    launch = platform.append(
        variant, scalars, interleaved=append.interleaved, quantises=quantises, elements=elements
    )
    copied = {"k": work.k, "v": work.v, "new_k": new_k, "new_v": append.new_v}
    return AppendStep(
        guard=SharedCacheGuard.of(platform.target, work, quantises) if new_k.numel() else None,
        names=(*copied, *optional),
        as_bits=tuple(name for name, x in copied.items() if x.dtype in FLOAT8),
        new_q=allocator(q.shape, q.dtype) if rotates else None,
        launch=launch,
    )


def _optional_tensors(work: Workload, append: Append, quantises: bool) -> Tensors:
    """Returns those of the call's optional tensors that the append kernel reads."""
    lengths = work.lengths
    wanted = {
        "cache_seqlens": lengths.cache_seqlens,
        "cache_batch_idx": lengths.cache_batch_idx,
        "block_table": lengths.block_table,
        "cu_seqlens_k_new": lengths.cu_seqlens_k_new,
        "cos": append.cos,
        "sin": append.sin,
        "rotary_seqlens": append.rotary_seqlens,
    }
    if append.cos is not None:
        wanted["cu_seqlens_q"] = lengths.cu_seqlens_q
    if quantises:
        wanted["k_descale"] = work.problem.descales.k_descale
        wanted["v_descale"] = work.problem.descales.v_descale
    return {name: x for name, x in wanted.items() if x is not None}
