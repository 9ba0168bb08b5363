"""The host and the kernels find the same lengths, and call the same ones bad."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from attention.kernels.common import sequences
from attention.options import Lengths
from attention.plan.lengths import LengthReader
from attention.plan.workload import Workload
from attention.problem import Problem, resolved
from fused_softmax.runtime.launching.pages import meta

BATCH, QUERIES, ROWS, APPENDED = 2, 6, 9, 4
INDICES = [
    ("cu_seqlens_q", "cu_seqlens_k"),
    ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"),
    ("cu_seqlens_q", "cu_seqlens_k", "block_table"),
    ("cu_seqlens_q", "seqused_k"),
    ("cache_seqlens",),
    ("cache_seqlens", "cache_leftpad"),
    ("cu_seqlens_q", "cache_seqlens", "cache_leftpad", "cu_seqlens_k_new"),
]


def random_indices(rng, name):
    """Most are in range, and a few just outside it."""
    if name == "block_table":
        return [[0]] * BATCH
    greatest = ROWS + 1 if rng.random() < 0.2 else 3
    values = [-1 if rng.random() < 0.05 else rng.randint(0, greatest) for _ in range(BATCH)]
    return list(accumulate([0, *values])) if name.startswith("cu_") else values


@pytest.mark.parametrize("names", INDICES, ids="-".join)
def test_the_host_reads_the_lengths_that_kernels_compute(monkeypatch, names):
    """Given lists in place of tensors, the kernels' addressing runs on Python integers."""
    monkeypatch.setattr(sequences, "T", SimpleNamespace(Select=lambda test, yes, no: yes if test else no))
    rng, outcomes = random.Random(0), set()
    q, k = meta((BATCH, QUERIES, 1, 8), torch.float32), meta((BATCH, ROWS, 1, 8), torch.float32)
    appended = APPENDED if "cache_seqlens" in names else 0
    for _ in range(200):
        lists = {name: random_indices(rng, name) for name in names}
        tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}
        work = Workload(resolved(Problem(q, k, k, Lengths(**tensors))), appended)
        args = SimpleNamespace(**lists, k=k, appended=appended)
        args.block_table = tensors.get("block_table")
        queries = [sequences.query_sequence(args, number, QUERIES) for number in range(BATCH)]
        keys = [sequences.key_sequence(args, work.variant, number) for number in range(BATCH)]

        is_valid = all(sequence.is_valid for sequence in queries + keys)
        outcomes.add(is_valid)
        if is_valid:
            read = LengthReader.of(work)(tensors)
            assert read.queries == [sequence.length for sequence in queries]
            assert read.keys() == [sequence.length for sequence in keys]
        else:
            with pytest.raises(ValueError, match="|".join(names)):
                LengthReader.of(work)(tensors)
    assert outcomes == {False, True}
