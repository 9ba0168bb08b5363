"""The plan that writes new tokens into a KV cache."""

import math

import torch

from attention.kernels.variant import Variant
from attention.plan.common import ELEMENTS_PER_TASK, Planner, Step, dtypes_of, pick
from attention.plan.overlap import check_distinct_elements
from attention.plan.shared_caches import guard_shared_caches
from attention.problem import FLOAT8, is_banded
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Tensors, dtype_name


def append(planner: Planner) -> Step:
    """The step writes into k and v, and with rotary replaces q."""
    given, q, new_k = planner.tensors, planner.q, planner.tensors["new_k"]
    for name in "kv":
        check_distinct_elements(f"{name}_cache", given[name])
    rotates, quantises = "cos" in given, new_k.dtype != planner.k.dtype
    optional = pick(given, "cache_seqlens cache_batch_idx block_table cu_seqlens_k_new cos sin")
    optional |= pick(given, "cu_seqlens_q " * rotates + "k_descale v_descale" * quantises)
    variant = Variant(dtype_name(q.dtype), dtypes_of(optional), float8=planner.float8)
    tokens = max(math.prod(new_k.shape[:2]), math.prod(q.shape[:2]) * rotates)
    if 0 in (tokens, planner.batch, planner.k.numel(), planner.capacity):
        return lambda tensors: tensors

    spec = planner.append_kernel(variant, planner.scalars["interleaved"], quantises)
    tasks = (new_k.numel() + q.numel() * rotates) // ELEMENTS_PER_TASK + 1
    # Without a band, flash-attn rotates all the queries to the first new key's position.
    fixed = dict(tokens=tokens, query_step=int(is_banded(planner.problem.mask)))
    written = pick(given, "k v new_k new_v")
    as_bits = [name for name, x in written.items() if x.dtype in FLOAT8]
    launch, names = planner.bind(planner.target, spec, tasks, **fixed), [*written, *optional]
    new_q = allocator(q.shape, q.dtype)
    guard = guard_shared_caches(planner) if new_k.numel() else None

    def run(tensors: Tensors) -> Tensors:
        if guard:
            tensors = guard(tensors)
        own = {name: tensors[name] for name in names}
        if rotates:
            own["q"], own["rotated_q"] = tensors["q"], new_q(tensors["q"])
        torch.autograd.graph.increment_version((own["k"], own["v"]))
        for name in as_bits:
            own[name] = own[name].view(torch.uint8)
        launch(own)
        return tensors | {"q": own["rotated_q"]} if rotates else tensors

    return run
