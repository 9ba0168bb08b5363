"""Attention's plans on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor

from attention.kernels.cpu import specs
from attention.kernels.specs import Scheduled
from attention.plan.common import KEYS_PER_SPLIT, Allocate, Differentiate, Planner, pick, summed
from attention.plan.indices import INDICES, index_checker, packed_lengths
from attention.problem import LARGEST_TILE
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.launching.pages import allocator
from fused_softmax.runtime.pytorch.dispatch import Plan
from fused_softmax.runtime.spec import Launch, Tensors
from fused_softmax.runtime.targets import cache_bytes, threads_for

# The products that are worth waking a thread for, a split, and launching a merge.
_PRODUCTS_PER_THREAD, _PRODUCTS_PER_SPLIT, _PRODUCTS_PER_MERGE = 2**15, 2**18, 2**22
_MOST_SPLITS = 64
_FEWEST_KEYS, _PACKED_STEP = 96, 32  # in a step, and what it is a multiple of
_TURNS = 4  # for each thread, so that they end together
_FEWEST_AT_ONCE = 2048  # keys, that are worth a pass over the queries
_MOST_SUMMED = 2**15  # keys in all copies, unless the sequence is longer
_WIDEST_VECTOR = 16  # floats


class CpuPlanner(Planner):
    vector, most_decoded, outer_loop = 1, 16, "q"
    has_latent_kernels = False  # a tile of keys is still in the cache when it is read as values
    reads_values = True
    append_kernel, merge_kernel = specs.CpuAppend, specs.CpuMerge
    most_copies = 64

    def spec(self, program: str, record: str = "") -> specs.CpuSpec:
        variant, instructions = self.variant(record), self.target.matmul_instructions(self.q.dtype)
        if program == "decode":
            return specs.CpuDecode(variant, 32, 256, instructions)
        kind = specs.CpuForward if program == "forward" else specs.CpuBackward
        return kind(variant, 64, LARGEST_TILE if "blocks" in self.tensors else 256, instructions)

    def keys_per_step(self, spec: Any) -> int:
        """A step's scores should stay in the L1 cache. The last bits depend on this, so no batch may."""
        if "blocks" in self.tensors:
            return spec.keys
        keys = max(cache_bytes()[0] * 2 // 3 // (4 * spec.queries), _FEWEST_KEYS)
        if spec.instructions == "amx" and isinstance(spec, specs.CpuForward):  # each step loads and stores O
            keys = max(keys, 2 * self._width)
        return min(keys, spec.keys, spec.panel_words // self._width) // _PACKED_STEP * _PACKED_STEP

    def tiles_per_task(self, spec: Any, splits: int) -> int:
        """As many tiles of queries as half the L2 holds, while each thread or split has a few turns."""
        if "blocks" in self.tensors:
            return LARGEST_TILE // spec.queries
        if spec.variant.writes_per_score:  # the sums of a broadcast mask go by single tiles
            return 1
        (slots, queries, heads, _), is_forward = self.q.shape, isinstance(spec, specs.CpuForward)
        tiles, panels = slots * math.ceil(queries / spec.queries), 2 if is_forward else 5
        held = min(cache_bytes()[1] // 2 // (4 * panels), spec.panel_words) // (self._width * spec.queries)
        if is_forward:
            held = min(held, tiles * heads // (_TURNS * torch.get_num_threads()))
        elif splits > 1:
            held = min(held, tiles // (_TURNS * self.batch * splits))
        return max(min(held, spec.max_tiles), 1)

    @property
    def _width(self) -> int:
        return max(dim + -dim % _WIDEST_VECTOR for dim in self.dims)

    def reads_in_place(self, x: Tensor) -> bool:
        return x.stride(-1) == 1

    def readable(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def checking_indices(self, plan: Plan) -> Plan:
        check = index_checker(self.problem, self.appended)

        def checked(tensors: Tensors) -> Any:
            check(tensors)
            return plan(tensors)

        return checked if INDICES & self.tensors.keys() else plan

    @staticmethod
    def bind(target: Any, spec: Any, workers: int, /, **fixed: Any) -> Launch:
        return binding.bind(target, spec, threads=threads_for(workers), **fixed)

    def launcher(self, spec: Any, workers: int, **fixed: Any) -> Launch:
        """A mod that indexes out of bounds makes its score NaN. A second run tells that from other NaNs."""
        if not isinstance(spec, specs.CpuDecode):
            tiles = self.tiles_per_task(spec, fixed.get("splits", 1))
            fixed |= dict(tiles_per_task=tiles, keys_per_step=self.keys_per_step(spec))
        launch = super().launcher(spec, workers, **fixed)
        if not spec.variant.has_mods or isinstance(spec, specs.CpuBackward):
            return launch
        again = super().launcher(spec, workers, **fixed, out_of_bounds_score=0.0)

        def nans(tensors: Tensors) -> int:
            return sum(int(x.isnan().sum()) for x in pick(tensors, "lse lses").values())

        def launch_and_check(tensors: Tensors) -> None:
            launch(tensors)
            if before := nans(tensors):
                again(tensors)
                if nans(tensors) < before:
                    shapes = ", ".join(str(tuple(x.shape)) for x in self.captured.values())
                    raise IndexError(
                        f"score_mod or mask_mod indexes outside a captured tensor ({shapes}) or divides an "
                        "integer by 0: clamp the index or the divisor, or mask those places"
                    )

        return launch_and_check

    def decode_grid(self, spec: Any, splits: int) -> tuple[int, int, int]:
        """A task takes as many key heads as it has room for, while every thread still gets one."""
        all_rows, kv_heads = math.prod(self.q.shape[:3]), self.k.shape[2]
        rows, products = all_rows // self.batch // kv_heads, all_rows * self.capacity * sum(self.dims)
        threads = threads_for(max(products // _PRODUCTS_PER_THREAD, 1))
        worth_a_merge = (
            min(products // _PRODUCTS_PER_SPLIT, _MOST_SPLITS) if products >= _PRODUCTS_PER_MERGE else 1
        )
        most_splits = min(math.ceil(self.capacity / KEYS_PER_SPLIT), worth_a_merge)
        most = min(spec.queries // rows, all_rows // rows * (splits or most_splits) // threads)
        heads = _largest_divisor(kv_heads, most)
        tasks = all_rows // (rows * heads) * math.ceil(rows * heads / spec.queries)
        splits = splits or min(_splits_to_balance(tasks, threads), most_splits)
        return heads, splits, min(threads, tasks * splits)

    def wanted_decode_tasks(self) -> int:
        threads = torch.get_num_threads()
        return _TURNS * threads if threads > 1 else 1

    def scheduler(self, spec: Any, tasks: int, **rule: int) -> Allocate:
        """As kernels/gpu/schedule.py, but a task takes as many KV heads as it has room for."""
        kv_heads, left, wanted = self.k.shape[2], self.problem.mask.left, rule["wanted_tasks"]
        group = self.q.shape[2] // kv_heads
        most_heads = self.batch * kv_heads * rule["most_splits"] // torch.get_num_threads()

        def work(queries: int, keys: int) -> tuple[int, int, int]:
            """The keys that a sequence sees, its tasks before any split, and their KV heads."""
            if not 0 < queries <= rule["decoded"]:
                return 0, 0, 1
            heads = _largest_divisor(kv_heads, min(spec.queries // (queries * group), most_heads))
            tiles = math.ceil(queries * group * heads / spec.queries)
            return min(keys, left + queries), kv_heads // heads * tiles, heads

        def schedule(tensors: Tensors) -> Tensor:
            starts, queries, keys = packed_lengths(tensors, self.capacity, self.appended)
            works, rows, before, parts = list(map(work, queries, keys)), [], 0, 0
            share = -(-sum(steps * count for steps, count, _ in works) // wanted) if wanted else 0
            for number in sorted(range(self.batch), key=works.__getitem__, reverse=True):
                steps, count, heads = works[number]
                splits = min(max(steps // max(share, rule["keys_per_split"]), 1), rule["most_splits"])
                splits = splits if queries[number] <= rule["splittable"] else 1
                rows.append(Scheduled(number, before, splits, parts, heads, starts[number], queries[number]))
                before, parts = before + count * splits, parts + queries[number] * splits * (splits > 1)
            return torch.tensor([*rows, Scheduled(0, before)], dtype=torch.int32, device="cpu")

        return schedule

    def is_deterministic(self) -> bool:
        return True

    def most_learned_copies(self) -> int:
        return min(super().most_learned_copies(), 4 * torch.get_num_threads())

    def deterministic_splits(self, tasks: int) -> int:
        return _splits_to_balance(tasks, torch.get_num_threads())

    def gradients(self, spec: Any, workers: dict[str, int], copies: int) -> Differentiate:
        """With many copies of the sums of dk and dv, it takes the keys a chunk at a time, to save memory."""
        keys, in_order = self.k.shape[1], not (self.is_packed or "blocks" in self.tensors)
        chunk = keys_at_once(keys, copies) if in_order else keys
        fixed = workers | {"has_all_keys": self.scalars["has_all_keys"] and chunk == keys}
        tasks, firsts = math.prod(workers.values()), range(0, keys, chunk)
        launches = {n: self.launcher(spec, tasks, **fixed, first_key=n, stop_key=n + chunk) for n in firsts}
        read = self.reader(spec, "out dout shift normaliser delta")
        # A few keys' rows stay in the cache wherever they lie, so their gradients can be their own sums.
        is_whole = self.q.dtype == torch.float32 and not any(dim % _WIDEST_VECTOR for dim in self.dims)
        in_place = is_whole and copies == 1 and keys <= _FEWEST_KEYS
        new_grads = [self.new_result(x.shape, x.dtype) for x in (self.q, self.k, self.v)]

        def run(tensors: Tensors) -> list[Tensor]:
            inputs, (dq, dk, dv) = read(tensors), [new(tensors) for new in new_grads]

            def run_chunk(first: int) -> None:
                parts = {"dk_sums": dk[:, first : first + chunk], "dv_sums": dv[:, first : first + chunk]}
                if in_place:
                    sums = {name: part.zero_()[None] for name, part in parts.items()}
                    return launches[first](inputs | sums | {"dq": dq})
                sums = {name: _new_sums(part, copies) for name, part in parts.items()}
                launches[first](inputs | sums | {"dq": dq})
                for name, part in parts.items():
                    part.copy_(summed(sums.pop(name))[..., : part.shape[3]])

            if chunk == keys:
                run_chunk(0)
                return [dq, dk, dv]
            dq_sum, delta = torch.zeros_like(dq, dtype=torch.float32), inputs["delta"].clone()
            for first in launches:
                inputs["delta"].copy_(delta)
                run_chunk(first)
                for total, part in zip(dq_sum.split(chunk, 1), dq.split(chunk, 1), strict=True):
                    total += part  # in pieces, because PyTorch first converts all of `part`
            return [dq.copy_(dq_sum), dk, dv]

        return run


def keys_at_once(keys: int, copies: int) -> int:
    """So few that all `copies` of their sums take a quarter of the memory of one for all the keys."""
    fewest = min(_FEWEST_AT_ONCE, _MOST_SUMMED // copies)
    return keys if copies == 1 else min(max(math.ceil(keys / (4 * copies)), fewest), keys)


def _largest_divisor(number: int, most: int) -> int:
    return next((count for count in range(min(most, number), 1, -1) if number % count == 0), 1)


def _splits_to_balance(tasks: int, threads: int) -> int:
    """The fewest splits that give each thread the same number of tasks, or at least `_TURNS`."""
    return min(threads // math.gcd(tasks, threads), math.ceil(_TURNS * threads / tasks))


def _new_sums(like: Tensor, copies: int) -> Tensor:
    slots, rows, heads, dim = like.shape  # a head's rows are kept together, for the cache's sake
    new = allocator((copies, slots, heads, rows, dim + -dim % _WIDEST_VECTOR), torch.float32)
    return new(like).zero_().transpose(2, 3)
