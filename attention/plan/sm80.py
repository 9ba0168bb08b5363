"""Attention's plans on any GPU, with the mma.sync kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention.kernels.gpu import specs
from attention.kernels.specs import Scheduled
from attention.kernels.split_kv import DecodeRule
from attention.kernels.variant import Variant
from attention.options import Lengths
from attention.plan import tiles
from attention.plan.common import (
    KEYS_PER_SPLIT,
    Allocate,
    Differentiate,
    Finish,
    Planner,
    Step,
    dtypes_of,
    pick,
    trimmed,
)
from attention.problem import is_banded
from fused_softmax.runtime.launching.binding import bind
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import VECTOR_BYTES

_BLOCKS_PER_SM = 4  # in decode, to keep enough loads in flight
_L2_BYTES = 2**25  # that keys and values may take
_SLAB_QUERIES = 16  # the rows in a piece of `dq_sums`


class Sm80Planner(Planner):
    vector, most_decoded, outer_loop = 8, 32, "k"
    needs_delta = False
    append_kernel, merge_kernel = specs.CudaAppend, specs.CudaMerge
    finisher_zeroes_padding = True

    def spec(self, program: str, record: str = "") -> specs.CudaSpec:
        banded = program != "decode" and is_banded(self.problem.mask)
        return tiles.choose(program, self.variant(record), self.dims, self.target, banded)

    def reads_in_place(self, x: Tensor) -> bool:
        """Loads are whole aligned vectors, and TMA takes no stride of 0."""
        steps = [x.data_ptr(), *(n * x.element_size() for n in x.stride()[:-1])]
        is_aligned = x.shape[-1] % self.vector == 0 and all(step % VECTOR_BYTES == 0 for step in steps)
        return is_aligned and x.stride(-1) == 1 and 0 not in x.stride()

    def readable(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, -x.shape[-1] % self.vector)) if x.shape[-1] % self.vector else x
        # The stride of a dimension of 1 is arbitrary, but the driver checks it.
        strides = [x.shape[-1] if n == 1 else s for n, s in zip(x.shape, x.stride(), strict=True)]
        x = x.as_strided(x.shape, strides)
        return x if self.reads_in_place(x) else x.clone(memory_format=torch.contiguous_format)

    def reader(self, spec: Any, more: str = "") -> Step:
        """A kernel loads 8-bit heads as narrower ones of q's dtype."""
        read, dtype = super().reader(spec, more), self.q.dtype

        def read_as_wider(tensors: Tensors) -> Tensors:
            inputs = read(tensors)
            return inputs | {"k": inputs["k"].view(dtype), "v": inputs["v"].view(dtype)}

        return read_as_wider if self.float8 else read

    def finisher(self, like: str, *, is_gradient: bool) -> Finish:
        """A kernel zeroes a packed result's padding, or makes it NaN if the sequences overlap."""
        if self.is_empty or not self.is_packed:
            return super().finisher(like, is_gradient=is_gradient)
        finish = bind(self.target, specs.CudaFinishPacked(is_gradient), blocks=self.target.processors)
        other = "cu_seqlens_k" if like == "q" else "cu_seqlens_q"

        def run(result: Tensor, tensors: Tensors) -> None:
            words = result.view(result.shape[1], -1).view(torch.int64)
            more = {"other_boundaries": tensors[other]} if is_gradient else {"lse": tensors["lse"]}
            finish({"words": words, "boundaries": tensors[f"cu_seqlens_{like}"], **more})

        return run

    def scheduler(self, spec: Any, tasks: int, **rule: int) -> Allocate:
        is_backward = "most_tiles" in rule
        kind: Any = specs.BackwardRule if is_backward else specs.ForwardRule
        kind = DecodeRule if "most_splits" in rule else kind
        lengths, mask = pick(self.tensors, " ".join(Lengths._fields)), self.problem.mask
        fixed = {f"{name}{axis}": self.tensors[name].shape[axis] for name in "qk" for axis in range(3)}
        fixed |= dict(batch=self.batch, appended=self.appended, left=mask.left, right=mask.right, tasks=tasks)
        kernel = specs.CudaSchedule(Variant("", dtypes_of(lengths)), kind)
        sort = bind(self.target, kernel, **fixed, **rule, size=spec.keys if is_backward else spec.queries)
        new = allocator((self.batch + 1, len(Scheduled._fields)), torch.int32)

        def run(tensors: Tensors) -> Tensor:
            own = {name: tensors[name] for name in lengths}
            own["schedule"] = new(tensors["q"])
            sort(own)
            return own["schedule"]

        return run

    def wanted_decode_tasks(self) -> int:
        return _BLOCKS_PER_SM * self.target.processors

    def forward_swizzle(self) -> int:
        heads, kv_heads = self.q.shape[2], self.k.shape[2]
        per_head = (
            max(self.lengths.max_seqlen_k, 1) * self.k.element_size() * sum(self.dims) * kv_heads / heads
        )
        return l2_swizzle(heads * self.q.shape[0], per_head) if is_banded(self.problem.mask) else 1

    def decode_grid(self, spec: Any, splits: int) -> tuple[int, int, int]:
        """It packs GQA: a task has the queries of all the heads that share a key head."""
        rows = math.prod(self.q.shape[1:3]) // self.k.shape[2]
        tasks = self.batch * self.k.shape[2] * math.ceil(rows / spec.queries)
        splits = splits or min(self.splits_to_fill(tasks), math.ceil(self.capacity / KEYS_PER_SPLIT))
        return 1, splits, tasks * splits

    def splits_to_fill(self, tasks: int) -> int:
        return min(math.ceil(_BLOCKS_PER_SM * self.target.processors / tasks), self.target.processors)

    def is_deterministic(self) -> bool:
        return self.problem.deterministic or torch.are_deterministic_algorithms_enabled()

    def most_learned_copies(self) -> int:
        """Here they only make the atomic additions contend less."""
        if self.is_deterministic():
            raise NotImplementedError(
                "on a GPU, the gradient of a tensor that score_mod captures is not deterministic: "
                "learn the bias through attn_mask, or do not ask for determinism"
            )
        return min(super().most_learned_copies(), self.target.processors)

    def deterministic_splits(self, tasks: int) -> int:
        return math.ceil(2 * self.target.processors / tasks)

    def gradients(self, spec: Any, workers: dict[str, int], copies: int) -> Differentiate:
        read, find_dq = self.reader(spec, "out dout"), self.backward_kernels(spec, workers, copies)
        shapes = ((*x.shape[:3], dim) for x, dim in zip((self.k, self.v), self.dims, strict=True))
        new_grads = [self.new_tokens(shape, "k") for shape in shapes]
        finish = self.finisher("k", is_gradient=True)

        def run(tensors: Tensors) -> list[Tensor]:
            dk, dv = (new(tensors) for new in new_grads)
            if "cache_seqlens" in tensors:  # no tile has the keys past a sequence's end
                dk, dv = dk.zero_(), dv.zero_()
            inputs = read(tensors) | {"dk": dk, "dv": dv}
            saved = pick(tensors, "lse shift normaliser delta") | pick(inputs, "out dout")
            del inputs["out"]
            grads = find_dq(inputs, saved), dk, dv
            finish(dk, tensors)
            finish(dv, tensors)
            return [
                trimmed(grad, x.shape[3]) for grad, x in zip(grads, (self.q, self.k, self.v), strict=True)
            ]

        return run

    def backward_kernels(self, spec: Any, workers: dict[str, int], copies: int) -> Callable[..., Tensor]:
        """A function of the main kernel's tensors and the preprocess's, which returns dq."""
        slots, queries, heads, _ = self.q.shape
        tiles, slabs = (
            queries // size + self.batch if self.is_packed else math.ceil(queries / size)
            for size in (spec.queries, _SLAB_QUERIES)
        )
        new_totals = allocator((slots, heads, tiles, len(spec.totals) * spec.queries), torch.float32)
        new_sums = allocator((copies, slots, heads, slabs, _SLAB_QUERIES * spec.dim), torch.float32)
        new_dq = self.new_tokens((slots, queries, heads, spec.dim), "q")
        finish = self.finisher("q", is_gradient=True)

        lengths = tuple(pick(self.tensors, "cu_seqlens_q seqused_q"))
        workspace_spec = spec.variant.dtype, spec.dim, spec.queries, lengths
        first = specs.Preprocess(*workspace_spec, spec.value_dim, spec.totals)
        preprocess = bind(self.target, first, has_delta=int("sink" in self.tensors or "dlse" in self.tensors))
        launch = self.backward_launcher(spec, workers)
        last = specs.Postprocess(*workspace_spec, spec.dq_vector)
        postprocess = bind(self.target, last, scale=self.problem.score.scale)

        def run(inputs: Tensors, saved: Tensors) -> Tensor:
            workspace = {"totals": new_totals(inputs["q"]), "dq_sums": new_sums(inputs["q"])}
            workspace |= {name: inputs[name] for name in lengths}
            dq = new_dq(inputs)
            preprocess({"delta": saved["lse"]} | saved | workspace)  # an unused delta still needs a tensor
            launch(inputs | workspace | {"shift": saved["shift"]})
            postprocess(workspace | {"dq": dq})
            finish(dq, inputs)
            return dq

        return run

    def backward_launcher(self, spec: Any, workers: dict[str, int]) -> Launch:
        has_all_keys = self.scalars["has_all_keys"]
        return self.launcher(spec, math.prod(workers.values()), **workers, has_all_keys=has_all_keys)


def l2_swizzle(heads: int, bytes_per_head: float) -> int:
    """How many heads' tiles are scheduled together: as many as fit the L2, in equal groups."""
    return math.ceil(heads / math.ceil(heads / max(_L2_BYTES // bytes_per_head, 1)))
