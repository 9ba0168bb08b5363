"""Hostile values in every argument that holds an index. The CPU raises, and a GPU gives NaN.

The emulator raises on an access outside the arguments, and the guards see one between a tensor's rows.
"""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from fused_softmax import cross_entropy
from tests.attention.problems import inputs, int32
from tests.fused_softmax.rows.problems import on_both
from tests.support import exhaustive_except, on, surrounded_by_nan

WILD = [-(2**31), -(2**31) + 1, -(2**30), -2, 10**6, 2**30, 2**31 - 64, 2**31 - 1]


def refused(backend, name):
    return pytest.raises((ValueError, IndexError), match=name) if backend.is_cpu else nullcontext()


def spoiled(tensor, rng, values=WILD):
    tensor = tensor.clone()
    for _ in range(rng.randint(1, 3)):
        tensor.view(-1)[rng.randrange(tensor.numel())] = rng.choice(values)
    return tensor


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_hostile_boundaries(backend, guards, name):
    rng = random.Random(0)
    for _ in range(12):
        x = guards.scattered(backend.randn(100, 1, 64), rng).requires_grad_()
        edges = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32(backend, [0, 30, 30, 100]))
        edges[name] = spoiled(edges[name], rng)
        with refused(backend, name):
            out = flash_attn_varlen_func(x, x, x, **edges, max_seqlen_q=70, max_seqlen_k=70, causal=True)
            assert out.isnan().any() and torch.autograd.grad(out.sum(), x)[0].isnan().any()
        guards.check()


@pytest.mark.parametrize("name", ["max_seqlen_q", "max_seqlen_k"])
def test_hostile_max_seqlen(backend, name):
    """On a GPU it is only a hint."""

    def results(longest):
        lengths = {"max_seqlen_q": 170, "max_seqlen_k": 170, name: longest}
        out = flash_attn_varlen_func(x, x, x, edges, edges, **lengths)
        return out, *torch.autograd.grad(out, x, x.detach())

    x, edges = surrounded_by_nan(backend.randn(200, 1, 64)).requires_grad_(), int32(backend, [0, 30, 200])
    expected = results(170)
    torch.testing.assert_close(results(10**9), expected)
    for longest in (0, 1, 169):
        with refused(backend, name):
            torch.testing.assert_close(results(longest), expected)
    for longest in (-1, 2**31, 2**64):
        with pytest.raises(ValueError, match=f"{name} must be from 0"):
            results(longest)


@pytest.mark.parametrize("name", ["cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_hostile_cache_indices(backend, name):
    rng = random.Random(0)
    memory = backend.tensor(torch.ones(2, 10, 9, 2, 64))
    indices = {"cache_seqlens": [25, 26], "cache_batch_idx": [1, 0], "cache_leftpad": [0, 3]}
    indices = {key: int32(backend, x) for key, x in indices.items()}
    indices["block_table"] = int32(backend, range(8)).view(2, 4)
    for _ in range(12):
        q, k, v = inputs(backend, 2, 2, heads=4, batch=2)
        hostile = indices | {name: spoiled(indices[name], rng)}
        with refused(backend, name):
            out = flash_attn_with_kvcache(
                q, *memory[:, 1:-1, 1:-1], k, v, **hostile, num_splits=rng.randint(0, 3)
            )
            is_bad = (hostile[name] != indices[name]).view(2, -1).any(1)
            is_bad = is_bad.flip(0) if name == "block_table" else is_bad
            assert torch.equal(out.isnan(), is_bad[:, None, None, None].expand_as(out))
            memory[:, 1:-1, 1:-1] = 1
        assert (memory == 1).all()


@on_both
def test_hostile_targets(backend, guards):
    rng = random.Random(0)
    for _ in range(12):
        x, weight = (guards.scattered(backend.randn(*shape), rng) for shape in [(1, 100), (100,)])
        x, weight = x.expand(5, -1).contiguous().requires_grad_(), weight.contiguous()
        target = spoiled(
            torch.arange(5, device=x.device), rng, [*WILD, -1, 100, 2**32, 2**32 + 1, -(2**63), 2**63 - 1]
        )
        with refused(backend, "target"):
            loss = cross_entropy(x, target, weight, reduction="none")
            loss.sum().backward()
            assert torch.equal(loss.isnan(), (target < 0) | (target >= 100))
        guards.check()


@on("cpu", "sm_80")
def test_hostile_indices_in_a_mod(backend, guards):
    rng = random.Random(0)
    for wild in (*(value for value in WILD if value != -2), 9, -10, 2**32, 2**63 - 1, -(2**63)):
        table, rows = (
            guards.scattered(backend.randn(9), rng),
            torch.zeros(20, dtype=torch.int64, device=backend.device),
        )
        rows[7] = wild
        mod = partial(lambda score, b, h, i, j, table, rows: score + table[rows[i]], table=table, rows=rows)
        with refused(backend, "indexes outside a captured tensor"):
            out = flash_attn_func(*inputs(backend, 20, 30), score_mod=mod)
            assert out.isnan().flatten(2).any(2)[0].tolist() == [i == 7 for i in range(20)]
        guards.check()
