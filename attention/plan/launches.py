"""Binds a kernel's scalars, and picks its tensors from a call's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attention.calls import Backward, Differentiation
from attention.kernels.specs import AttentionSpec, Goal, SurveySpec
from attention.kernels.variant import kernel_scalars
from attention.options import BLOCK_LISTS, HVP_TOTALS
from attention.plan.block_sparse import BlockLists
from attention.plan.workload import Side, Workload
from attention.problem import captured_name
from fused_softmax.runtime.launching.binding import bind
from fused_softmax.runtime.spec import Launch, Spec, Tensors
from fused_softmax.runtime.targets import Target

FORWARD_RESULTS = ("out", "lse", "shift", "normaliser")
JVP_RESULTS = (*FORWARD_RESULTS, "out_tangent", "lse_tangent")
# The tensors of a weights kernel, besides the problem's.
WEIGHTS_TENSORS = {
    Goal.WEIGHTS: ("lse", "shift", "normaliser", "weights"),
    Goal.STATISTICS: ("lse", "shift", "normaliser", "entropy", "key_masses"),
    Goal.DELTA: ("lse", "shift", "normaliser", "dlse"),
}


class Group(Protocol):
    """A NamedTuple whose fields are a kernel's parameters: scalars, or meta tensors as `bind` takes."""

    def _asdict(self) -> dict[str, Any]: ...


def bind_groups(target: Target, spec: Spec, *groups: Group, **scalars: Any) -> Launch:
    """Like `bind`, with arguments in groups."""
    fixed: dict[str, Any] = scalars
    for group in groups:
        fixed.update(group._asdict())
    return bind(target, spec, **fixed)


def bind_attention(
    target: Target,
    spec: AttentionSpec | SurveySpec,
    work: Workload,
    *groups: Group,
    out_of_bounds_score: float = math.nan,
) -> Launch:
    """Binds a forward, decode, backward or survey kernel to the call's own scalars and to `groups`.

    `out_of_bounds_score` is the score wherever a mod indexes outside a captured tensor.
    """
    scalars = kernel_scalars(work.problem, spec.variant)
    if work.all_queries is not None:
        scalars["all_queries"] = work.all_queries
    return bind_groups(
        target,
        spec,
        *groups,
        **scalars,
        varying=work.growing,
        batch=work.batch,
        appended=work.appended,
        out_of_bounds_score=out_of_bounds_score,
        minus_zero=-0.0,  # a compiler cannot drop its addition: see `unfused`
    )


class HeadAccess(NamedTuple):
    """How a platform's kernels read q, k, v and the other (slots, rows, heads, dim) tensors."""

    reads_in_place: Callable[[Tensor], bool]
    readable: Callable[[Tensor], Tensor]  # makes the copy that they read otherwise
    cache_view: torch.dtype | None = None  # the dtype as which they see k and v, if not their own


@dataclass(frozen=True)
class Inputs:
    """Picks a kernel's tensors from a call's, and copies those that it cannot read in place."""

    names: tuple[str, ...]
    copied: tuple[str, ...]
    access: HeadAccess
    block_lists: BlockLists | None

    @classmethod
    def of(
        cls,
        work: Workload,
        access: HeadAccess,
        tile: tuple[int, int],
        *,
        outer: Side = Side.QUERIES,
        more: Sequence[str] = (),
        more_heads: Tensors | None = None,
    ) -> "Inputs":
        """Returns the inputs of a kernel that takes the problem's tensors, `more`, and `more_heads`.

        `tile` is the queries and keys that a block mask is listed by, and `outer` the kernel's outer loop.
        """
        heads = {"q": work.q, "k": work.k, "v": work.v, **(more_heads or {})}
        if work.tangents is not None:
            heads |= work.tangents.heads
        optional = [tensor.name for tensor in work.variant.tensors if tensor is not BLOCK_LISTS]
        captured = map(captured_name, range(len(work.problem.score.captured)))
        return cls(
            names=(*heads, *optional, *captured, *more),
            copied=tuple(name for name, x in heads.items() if not access.reads_in_place(x)),
            access=access,
            block_lists=BlockLists(work, *tile, outer) if work.variant.has(BLOCK_LISTS) else None,
        )

    def __call__(self, tensors: Tensors) -> Tensors:
        inputs = {}
        for name in self.names:  # quicker than a comprehension
            inputs[name] = tensors[name]
        for name in self.copied:
            inputs[name] = self.access.readable(inputs[name])
        cache_view = self.access.cache_view
        if cache_view is not None:
            inputs["k"] = inputs["k"].view(cache_view)
            inputs["v"] = inputs["v"].view(cache_view)
        if self.block_lists is not None:
            inputs["block_lists"] = self.block_lists(tensors["blocks"])
        return inputs


@dataclass(frozen=True)
class LaunchOnInputs:
    """Launches a kernel on its share of a call's tensors."""

    inputs: Inputs
    launch: Launch

    def __call__(self, tensors: Tensors) -> None:
        self.launch(self.inputs(tensors))


def query_outer_inputs(
    work: Workload, call: Differentiation, access: HeadAccess, tile: tuple[int, int]
) -> Inputs:
    """Returns the inputs of the HVP, or of a backward kernel that loops over queries and so finds delta."""
    if isinstance(call, Backward):
        heads = {"out": call.out, "dout": call.dout}
        return Inputs.of(work, access, tile, more=("shift", "normaliser", "delta"), more_heads=heads)
    return Inputs.of(work, access, tile, more=HVP_TOTALS, more_heads={"dout": call.dout})
