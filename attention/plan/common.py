"""The plans of attention's ops, as far as they are the same on every machine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from attention.kernels import specs
from attention.plan.block_sparse import block_lists_of
from attention.plan.indices import check_distinct_elements
from attention.problem import (
    TENSORS,
    batch_size,
    is_banded,
    key_capacity,
    learned_tensors,
    problem_of,
    recorded_shape,
    resolved,
    scales_first,
)
from fused_softmax.runtime import launching
from fused_softmax.runtime.dispatch import Plan
from fused_softmax.runtime.pages import allocator, meta
from fused_softmax.runtime.spec import Launch, Tensors, dtype_name

Step = Callable[[Tensors], Tensors]
Allocate = Callable[[Tensors], Tensor]  # from a call's tensors to a new one
Differentiate = Callable[[Tensors], Sequence[Tensor]]  # to dq, dk and dv

KEYS_PER_SPLIT = 256  # at least
_ELEMENTS_PER_TASK = 2**15  # of a copy or a merge, that are worth waking a CPU thread for
_FEW_SUMS = 2**20
_MOST_COPIES = 16  # of a gradient, in a deterministic backward pass


class Planner(ABC):
    """Plans one call. `tensors` are meta tensors, and a plan gets the real ones under the same names."""

    vector: ClassVar[int]  # head dimensions are padded to a multiple of this
    most_decoded: ClassVar[int]  # up to so many queries, the decode kernel beats the forward one
    outer_loop: ClassVar[str]  # the backward kernel's is over the tiles of "q" or of "k"
    needs_delta: ClassVar[bool] = True  # even where it starts as 0 and is not returned
    append_kernel: ClassVar[type[specs.AppendSpec]]
    merge_kernel: ClassVar[type[specs.MergeSpec]]

    def __init__(self, target: Any, tensors: Tensors, scalars: dict[str, Any]) -> None:
        self.target, self.tensors, self.scalars = target, tensors, scalars
        self.captured = {name: x for name, x in tensors.items() if name.startswith("captured")}
        self.problem = problem = resolved(
            problem_of(tensors | scalars | {"captured": [*self.captured.values()]})
        )
        self.learned = tuple(n for n, flag in enumerate(scalars.get("learned", "")) if flag == "1")
        self.learned_size = sum(x.numel() for x in learned_tensors(problem, scalars.get("learned", "")))
        self.appended = tensors["new_k"].shape[1] if "new_k" in tensors else 0
        self.q, self.k, self.v, self.lengths = problem.q, problem.k, problem.v, problem.lengths
        self.batch, self.is_packed = batch_size(self.q, self.lengths), "cu_seqlens_q" in tensors
        self.capacity = key_capacity(self.k, self.lengths.block_table)
        self.dims = tuple(x.shape[3] + -x.shape[3] % self.vector for x in (self.k, self.v))
        self.is_empty = 0 in (self.batch, *(x.numel() for x in pick(tensors, "q k block_table").values()))
        self._optional = {name: tensors[name] for name in TENSORS[3:] if name in tensors and name != "blocks"}

    def forward(self) -> Plan:
        """The plan returns out, the LSE, the shift and the normaliser."""
        return self.checking_indices(self._forward())

    def inference(self) -> Plan:
        """The plan appends any new keys and values, and returns out and the LSE."""
        splits, can_decode = self.scalars["num_splits"], not pick(self.tensors, "cu_seqlens_q blocks seed")
        decodes = can_decode and not self.is_empty and (splits > 1 or self.q.shape[1] <= self.most_decoded)
        attend = self._decode(splits) if decodes else self._forward()
        append = self._append() if "new_k" in self.tensors else None
        return self.checking_indices(lambda tensors: attend(append(tensors) if append else tensors)[:2])

    def backward(self) -> Plan:
        """The plan returns dq, dk, dv, what is recorded, with a sink each query's delta, and `dcaptured`."""
        record, has_sink = self.scalars["record"], "sink" in self.tensors
        shape = recorded_shape(self.problem, record)
        empty = shape, 1, _zero_gradients
        sizes, copies, differentiate = empty if self.is_empty else self._backward(record, shape)

        def run(tensors: Tensors) -> tuple[Tensor, ...]:
            lse, recorded = tensors["lse"], tensors["lse"].new_zeros(sizes)
            tensors |= {record: recorded} if record else {}
            if self.needs_delta or has_sink or "dlse" in tensors:  # the kernels add O . dO to it
                tensors["delta"] = torch.zeros_like(tensors["shift"])
            if "dlse" in tensors:
                tensors["delta"].sub_(tensors["dlse"].masked_fill(lse == -math.inf, 0))
            sums = tensors["dcaptured"] = lse.new_zeros((copies, self.learned_size), dtype=torch.float64)
            grads, delta = differentiate(tensors), tensors["delta"] if has_sink else lse.new_empty(0)
            return *grads, recorded.sum_to_size(shape), delta, summed(sums)

        return run

    @classmethod
    def merge(cls, target: Any, outs: Tensor, lses: Tensor, dtype: torch.dtype) -> Plan:
        """`outs` is (parts, batch, queries, heads, dim), and `lses` (parts, batch, heads, queries).

        In place of the latter, decode passes the maxima and the sums, stacked.
        """
        lses = lses[None] if lses.dim() == 4 else lses
        new_out, new_lse = allocator(outs.shape[1:], dtype), allocator(lses.shape[2:], torch.float32)
        copies, spec = outs.stride(-1) != 1, cls.merge_kernel(dtype_name(outs.dtype), dtype_name(dtype))
        views = {"outs": meta(outs.shape, outs.dtype) if copies else outs, "lses": lses}
        tasks = math.ceil(outs.numel() / _ELEMENTS_PER_TASK)
        launch = cls.bind(target, spec, tasks, **views) if tasks else lambda _: None

        def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
            outs, lses = tensors["outs"].contiguous() if copies else tensors["outs"], tensors["lses"]
            out, lse = new_out(lses), new_lse(lses)
            launch({"outs": outs, "lses": lses, "out": out, "lse": lse})
            return out, lse

        return run

    def _forward(self) -> Plan:
        (slots, queries, heads, _), value_dim = self.q.shape, self.v.shape[3]
        new_rows = [self.new_result((slots, heads, queries), torch.float32, x) for x in (-math.inf, 0, 0)]
        if self.is_empty:
            new_out = self.new_result((slots, queries, heads, value_dim), self.q.dtype)
            if "sink" in self.tensors:
                new_lse = new_rows[0]
                new_rows[0] = lambda tensors: new_lse(tensors).copy_(tensors["sink"][:, None])
            return lambda tensors: tuple(new(tensors) for new in (new_out, *new_rows))

        spec = self.spec("forward")
        tiles = slots * math.ceil(queries / spec.queries) + self.batch * self.is_packed  # at most
        launch = self.launcher(spec, heads * tiles, l2_swizzle=self.forward_swizzle())
        read, new_out = self.reader(spec), self.new_tokens((slots, queries, heads, self.dims[1]), "q")

        def run(tensors: Tensors) -> tuple[Tensor, ...]:
            out, (lse, shift, normaliser) = new_out(tensors), [new(tensors) for new in new_rows]
            launch(read(tensors) | {"out": out, "lse": lse, "shift": shift, "normaliser": normaliser})
            return trimmed(out, value_dim), lse, shift, normaliser

        return run

    def _decode(self, splits: int) -> Plan:
        """Split-KV: float32 results for each split of the keys, and then their merge."""
        (batch, queries, heads, _), width, dtype = self.q.shape, self.dims[1], self.q.dtype
        spec = self.spec("decode")
        rows, splits, tasks = self.decode_grid(spec, splits)
        merges = splits > 1 or queries > 1 or width > self.v.shape[3]
        if merges:
            out = meta((splits, batch, heads, queries, width), torch.float32)
            lse, written, unused = meta((2, *out.shape[:-1]), torch.float32), "outs", "out"
            merge = self.merge(self.target, out.transpose(2, 3)[..., : self.v.shape[3]], lse, dtype)
        else:
            out = meta((batch, 1, heads, width), dtype)
            lse, written, unused = meta((batch, heads, 1), torch.float32), "out", "outs"
        views = {
            written: out.view(-1, rows, width),
            unused: meta((0, rows, width), dtype if merges else lse.dtype),
        }
        launch = self.launcher(spec, tasks, splits=splits, lses=lse.view(1 + merges, -1, rows), **views)
        read, (new_out, new_lse) = self.reader(spec), [allocator(x.shape, x.dtype) for x in (out, lse)]

        def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
            tensors = read(tensors)
            out = tensors[written] = new_out(tensors["q"])
            lse = tensors["lses"] = new_lse(out)
            tensors[unused] = tensors["q"] if merges else lse  # any tensor of the right dtype
            launch(tensors)
            return merge(tensors) if merges else (out, lse)

        return run

    def _append(self) -> Step:
        """The step writes into k and v, and with rotary replaces q."""
        q, new_k, rotates = self.q, self.tensors["new_k"], "cos" in self.tensors
        for name in "kv":
            check_distinct_elements(f"{name}_cache", self.tensors[name])
        optional = pick(self.tensors, "cache_seqlens cache_batch_idx block_table cos sin")
        variant = specs.Variant(dtype_name(q.dtype), _dtypes(optional))
        spec = self.append_kernel(variant, self.scalars["interleaved"])
        tokens, names = max(new_k.shape[1], q.shape[1] * rotates), ["k", "v", "new_k", "new_v", *optional]
        if 0 in (tokens, self.batch, self.k.numel(), self.capacity):
            return lambda tensors: tensors
        tasks = (new_k.numel() + q.numel() * rotates) // _ELEMENTS_PER_TASK + 1
        # Without a band, flash-attn rotates all the queries to the first new key's position.
        query_step = int(is_banded(self.problem.mask))
        launch = self.bind(self.target, spec, tasks, tokens=tokens, query_step=query_step)
        new_q = allocator(q.shape, q.dtype)

        def run(tensors: Tensors) -> Tensors:
            own = {name: tensors[name] for name in names}
            if rotates:
                own["q"], own["rotated_q"] = tensors["q"], new_q(tensors["q"])
            torch.autograd.graph.increment_version((own["k"], own["v"]))
            launch(own)
            return tensors | {"q": own["rotated_q"]} if rotates else tensors

        return run

    def _backward(self, record: str, shape: tuple[int, ...]) -> tuple[Sequence[int], int, Differentiate]:
        """Also the shape in which the kernel records, and the copies of `dcaptured`. See its `Worker`."""
        spec, lengths, is_q = self.spec("backward", record), self.lengths, self.outer_loop == "q"
        tile, longest = (spec.queries, lengths.max_seqlen_q) if is_q else (spec.keys, lengths.max_seqlen_k)
        # Workers loop until their sequence ends, so max_seqlen is only a hint, and a loose one costs little.
        average = math.prod(self.tensors[self.outer_loop].shape[:2]) / self.batch
        batch, heads = self.batch, self.k.shape[2]
        splits, copies, sizes = max(math.ceil(min(longest, 16 * average) / tile), 1), 1, list(shape)
        most = self.most_learned_copies() if self.learned else 1
        if self.is_deterministic():  # each split gets its own copy of the sums, so few are wanted
            if record:  # one worker takes all the sequences, or heads, that share the mask
                batch, heads = min(batch, shape[0]), min(heads, shape[1])
            if self.learned:  # each worker has a copy
                heads = heads if heads <= most else 1
                batch = min(batch, most // heads)
                splits = min(splits, most // heads // batch)
            splits = copies = min(self.deterministic_splits(batch * heads), splits, _MOST_COPIES)
            for axis, name, size in [(2, "q", spec.queries), (3, "k", spec.keys)] * bool(record):
                if shape[axis] == 1:  # broadcast within a tile: each place in it gets a sum of its own
                    sizes[axis] = size * (splits if name == self.outer_loop else 1)
        workers = dict(batch_workers=batch, head_workers=heads, splits=splits)
        return sizes, min(most, batch * heads * splits), self.gradients(spec, workers, copies)

    def most_learned_copies(self) -> int:
        """Of `dcaptured`: as many as take about the memory of q's gradient."""
        if self.learned_size >= 2**31:
            raise ValueError("score_mod learns over 2^31 elements: pass the bias as attn_mask")
        return max(max(self.q.numel() // 2, _FEW_SUMS) // self.learned_size, 1)

    def variant(self, record: str = "") -> specs.Variant:
        mask, score = self.problem.mask, self.problem.score
        optional = _dtypes(self._optional) + ((record, "float32"),) * bool(record)
        optional += (("block_lists", "int32"),) * (mask.blocks is not None)
        optional += (("dcaptured", "float64"),) * bool(self.learned)
        captured = tuple((dtype_name(x.dtype), x.dim()) for x in self.captured.values())
        changes = scales_first(self.problem), score.softcap > 0, score.score_mod, mask.mask_mod
        return specs.Variant(dtype_name(self.q.dtype), optional, *changes, captured, self.learned)

    def reader(self, spec: Any, more: str = "") -> Step:
        """Picks the problem's tensors and `more`, and copies those that the kernel cannot read in place."""
        names = ["q", "k", "v", *self._optional, *self.captured, *more.split()]
        names += [name for name in ("dmask", "probabilities", "dcaptured") if spec.variant.has(name)]
        heads = pick(self.tensors, "q k v out dout")
        copied = [name for name, x in heads.items() if not self.reads_in_place(x)]

        def read(tensors: Tensors) -> Tensors:
            inputs = {name: tensors[name] for name in names}
            for name in copied:
                inputs[name] = self.readable(inputs[name])
            if "blocks" in tensors:
                inputs["block_lists"] = block_lists_of(tensors["blocks"], self.problem, spec)
            return inputs

        return read

    def launcher(self, spec: Any, tasks: int, **fixed: Any) -> Launch:
        """For a forward, decode or backward kernel."""
        mask, score, p = self.problem.mask, self.problem.score, self.problem.dropout.dropout_p
        fixed |= dict(batch=self.batch, appended=self.appended, left=mask.left, right=mask.right)
        fixed |= dict(self.problem.shard._asdict(), minus_zero=-0.0)
        fixed |= dict(scale=score.scale, softcap=score.softcap, dropout_scale=1 / (1 - p) if p < 1 else 0.0)
        fixed |= dict(dropout_threshold=round(p * specs.DROPOUT_LEVELS))
        return self.bind(self.target, spec, tasks, **{"out_of_bounds_score": math.nan} | fixed)

    @staticmethod
    def bind(target: Any, spec: Any, tasks: int, **fixed: Any) -> Launch:
        return launching.bind(target, spec, **fixed)

    def new_result(self, shape: Sequence[int], dtype: torch.dtype, fill: float = 0) -> Allocate:
        """Packed tokens outside every sequence are in no kernel's tile, and keep `fill`."""
        new = allocator(shape, dtype)
        if self.is_empty or self.is_packed:
            return lambda tensors: new(tensors["q"]).fill_(fill)
        return lambda tensors: new(tensors["q"])

    def new_tokens(self, shape: Sequence[int], like: str) -> Allocate:
        """For a result with the tokens of "q" or of "k"."""
        return self.new_result(shape, self.q.dtype)

    def checking_indices(self, plan: Plan) -> Plan:
        """On a GPU that would cost a sync, and the kernels clamp them instead."""
        return plan

    def forward_swizzle(self) -> int:
        return 1

    @abstractmethod
    def spec(self, program: str, record: str = "") -> Any:
        """The kernel for "forward", "decode" or "backward"."""

    @abstractmethod
    def reads_in_place(self, x: Tensor) -> bool: ...

    @abstractmethod
    def readable(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def decode_grid(self, spec: Any, splits: int) -> tuple[int, int, int]:
        """The rows of an entry (see `decode_parameters`), the splits unless they are given, and the tasks."""

    @abstractmethod
    def is_deterministic(self) -> bool: ...

    @abstractmethod
    def deterministic_splits(self, tasks: int) -> int:
        """How many splits of each task would keep the machine busy."""

    @abstractmethod
    def gradients(self, spec: Any, workers: dict[str, int], copies: int) -> Differentiate: ...


def pick(tensors: Tensors, names: str) -> Tensors:
    """Those of `names` that are there."""
    return {name: tensors[name] for name in names.split() if name in tensors}


def trimmed(x: Tensor, dim: int) -> Tensor:
    """Without the padding of its head dimension."""
    return x if x.shape[-1] == dim else x[..., :dim].clone(memory_format=torch.contiguous_format)


def summed(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


def _dtypes(tensors: Tensors) -> tuple[tuple[str, str], ...]:
    return tuple((name, dtype_name(tensor.dtype)) for name, tensor in tensors.items())


def _zero_gradients(tensors: Tensors) -> list[Tensor]:
    return [tensors[name].new_zeros(tensors[name].shape) for name in "qkv"]
