"""Any tensor: where the values lie makes no difference, and nothing around them is touched."""

import os
import random
import subprocess
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attention import flash_attn_func, flash_attn_with_kvcache, merge_attention_states
from fused_softmax import cross_entropy, log_softmax, softmax
from fused_softmax.runtime.compiling.cxx import find_compiler
from tests.attention.problems import check_with_gradients, inputs, int32
from tests.attention.test_options import COMBINATIONS, USUAL_COMBINATIONS, problem_with, survivors_of
from tests.fused_softmax.rows.problems import (
    REDUCTIONS,
    SCANS,
    assert_close_to_float64,
    check,
    on_both,
    sample,
)
from tests.support import INF, Sweep, exhaustive, exhaustive_except, on, python, spread_out


def with_gradient(function, x, upstream):
    x = x.detach().requires_grad_()
    result = function(x)
    return result, *torch.autograd.grad(result, x, upstream.to(x.dtype))


def check_row_function(sweep, ours, pytorch, x, upstream):
    sides = [(ours, x), (pytorch, x.double()), (pytorch, x)]
    results, gradients = zip(*(with_gradient(*side, upstream) for side in sides), strict=True)
    assert_close_to_float64(*results, 2, x.shape[1])
    if x.dtype == torch.float64:
        assert_close_to_float64(*gradients, 3, x.shape[1])
    else:
        sweep(*gradients, 3, ours.func.__name__)


def check_random_rows(backend, guards, seed, count, dtype, kinds):
    rng, sweep = random.Random(seed), Sweep()
    for _ in range(count):
        scatter = partial(guards.scattered, rng=rng)
        shape = [rng.choice([1, 2, 3, 5, 16, 17]) for _ in range(rng.randint(2, 3))]
        shape[1] = length = rng.choice([rng.randint(16, 70), 128, rng.randint(71, 5000)])
        op, dim = rng.choice(kinds), 1
        x = scatter(sample(op, shape, dtype, backend.device))
        if op == "cross_entropy":
            target = torch.randint(length, x[:, 0].shape, device=x.device)
            options = {
                "target": scatter(target),
                "reduction": "none",
                "label_smoothing": rng.choice([0, 0.1]) * (dtype != torch.float64),  # PyTorch's is too rough
            }
            sides = (partial(side, **options) for side in (cross_entropy, F.cross_entropy))
            check_row_function(sweep, *sides, x, scatter(torch.rand_like(x[:, 0]) + 1))
        elif op == "masked":
            mask, bias = torch.rand_like(x[:1]) < 0.9, torch.randn_like(x)
            mask[:, 0] = True
            ours = partial(softmax, dim=dim, scale=0.5, mask=scatter(mask), bias=scatter(bias))
            plain = partial(masked_softmax, mask=mask, bias=bias)
            check_row_function(sweep, ours, plain, x, scatter(torch.randn_like(x)))
        elif op == "log_softmax":
            sides = (partial(side, dim=dim) for side in (log_softmax, torch.log_softmax))
            check_row_function(sweep, *sides, x, scatter(torch.randn_like(x)))
        else:
            check(op, x, dim)
        guards.check()
    sweep.check()


def masked_softmax(x, mask, bias):
    return (x * 0.5 + bias).masked_fill(~mask, -INF).softmax(1)


KINDS = ["softmax", "log_softmax", "masked", "cross_entropy"]


@on("cpu")
@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float16", "float64"],
)
@exhaustive_except(dtype="float32")
def test_random_rows(backend, guards, dtype):
    check_random_rows(backend, guards, 0, 150, getattr(torch, dtype), [*KINDS * 3, "sum", "argmax", "cumsum"])


@exhaustive
@on("cpu")
def test_random_reductions(backend, guards):
    check_random_rows(backend, guards, 1, 300, torch.float32, REDUCTIONS + SCANS)


@on("sm_80")
@pytest.mark.parametrize("seed", range(4))
@exhaustive_except(seed=0)
def test_random_rows_on_a_gpu(backend, guards, seed):
    check_random_rows(backend, guards, seed, 4, [torch.bfloat16, torch.float32][seed % 2], KINDS)


@pytest.mark.parametrize("combination", ["", *COMBINATIONS])
@exhaustive_except(dict(backend=["cpu", "sm_90a"], combination=""), *USUAL_COMBINATIONS)
def test_random_attention(backend, guards, combination):
    """The options' values and the shapes vary. Which options are given does not, as that takes a kernel."""
    rng, sweep = random.Random(combination), Sweep()
    (q, _, v), given = problem_with(backend, combination.split())
    for _ in range(12 if backend.is_cpu else 2):
        scatter, options = partial(guards.scattered, rng=rng), dict(given)
        queries, keys = rng.randint(20, 140), rng.randint(20, 200)
        tensors = inputs(backend, queries, keys, q.shape[3], 4, rng.choice([1, 2, 4]), 3)
        tensors = (*tensors[:2], tensors[2][..., : v.shape[3]])
        options |= {"causal": rng.random() < 0.5, "window_size": (rng.choice([-1, rng.randint(9, 99)]), -1)}
        if "lengths" in options:
            options["lengths"] = [
                (queries, keys),
                *((rng.randint(0, queries), rng.randint(0, keys)) for _ in "ab"),
            ]
        if "survivors" in options:
            options["survivors"] = survivors_of(backend, (3, 4, queries, keys), options["dropout_p"])
        if "attn_mask" in options:
            options["attn_mask"] = options["attn_mask"][..., :queries, :keys]
        options = {name: scatter(x) if torch.is_tensor(x) else x for name, x in options.items()}
        check_with_gradients(*map(scatter, tensors), judge=sweep, **options)
        guards.check()
    sweep.check()


def test_random_decoding(backend, guards):
    rng = random.Random(0)
    for _ in range(30 if backend.is_cpu else 4):
        batch, keys, kv_heads = rng.randint(1, 3), rng.randint(1, 600), rng.randint(1, 3)
        q, k, v = inputs(backend, rng.randint(1, 5), keys, 64, kv_heads * rng.randint(1, 4), kv_heads, batch)
        lengths = int32(backend, [rng.randint(0, keys) for _ in range(batch)])
        call = partial(flash_attn_with_kvcache, causal=True, num_splits=rng.randint(1, 4), return_lse=True)
        scattered = [guards.scattered(x, rng) for x in (q, k, v, lengths)]
        actual, expected = (
            call(*scattered[:3], cache_seqlens=scattered[3]),
            call(q, k, v, cache_seqlens=lengths),
        )
        assert all(map(torch.equal, actual, expected)) and not actual[0].isnan().any()
        guards.check()


@on_both
def test_row_operands_past_2_to_the_31(backend):
    def results(place):
        masked = partial(softmax, mask=place(x > -1), bias=place(x))
        loss = partial(cross_entropy, target=torch.tensor([0, 50, 99], device=x.device), reduction="none")
        return *with_gradient(masked, place(x), place(x)), *with_gradient(loss, place(x), x[:, 0])

    x = backend.randn(3, 100)
    torch.testing.assert_close(results(partial(spread_out, dim=0)), results(torch.clone))


@on("cpu", "sm_80")
def test_masks_appends_and_merges_past_2_to_the_31(backend):
    def results(place):
        pages = [place(x.view(8, 10, 2, 64).clone()) for x in (k, v)]
        table, lengths = int32(backend, [[0, 1, 2, 3], [4, 5, 6, 7]]), int32(backend, [3, 39])
        new = (place(x[:, :1]) for x in (k, v))
        decoded = flash_attn_with_kvcache(q[:, :1], *pages, *new, cache_seqlens=lengths, block_table=table)
        masked, lse = flash_attn_func(q, k, v, attn_mask=place(mask), return_lse=True)
        merged = merge_attention_states(place(torch.stack([masked, q])), place(torch.stack([lse, -lse])))
        return decoded, *pages, masked, *merged

    (q, k, v), mask = inputs(backend, 30, 40, batch=2), backend.randn(2, 2, 30, 40) > 0
    assert all(map(torch.equal, results(partial(spread_out, dim=0)), results(torch.clone)))


@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_backward_and_decode_of_more_than_65535_batches_or_heads(backend, batch, heads):
    """With one key, the output is its value, and dv is dout."""
    q, k, v = (x.requires_grad_() for x in inputs(backend, 1, 1, 64, heads, heads, batch))
    with backend.sampling():
        out = flash_attn_func(q, k, v)
        (dv,) = torch.autograd.grad(out, v, q.detach())
        decoded = flash_attn_with_kvcache(q, k, v, cache_seqlens=1)
    checked = [0, -1] if backend.is_emulated else slice(None)
    for actual, expected in ((dv, q), (decoded, v)):
        torch.testing.assert_close(actual.view(-1, 64)[checked], expected.view(-1, 64)[checked])


@exhaustive
@pytest.mark.parametrize("simd", ["", "portable"])  # the sanitizer does not see AVX-512's masked loads
def test_the_cpu_kernels_under_addresssanitizer(tmp_path, simd):
    compiler = tmp_path / "sanitizing"
    compiler.write_text(f'#!/bin/sh\nexec {find_compiler()} -fsanitize=address "$@"\n')
    compiler.chmod(0o755)
    libraries = [
        subprocess.check_output([find_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    files = [
        "attention/test_forward",
        "attention/test_backward",
        "attention/test_varlen",
        "attention/test_kvcache",
        "attention/test_select_keys",
    ]
    files += ["fused_softmax/rows/test_softmax", "fused_softmax/rows/test_cross_entropy", "test_hostile"]
    selection = [
        "-m",
        "",
        "-k",
        "cpu and (random or hostile) and not dtype2",
        *(f"tests/{name}.py" for name in files),
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "CXX": compiler.name}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FUSED_SOFTMAX_SIMD": simd}
    python("-m", "pytest", "-x", "-s", "-p", "no:cacheprovider", *selection, **environment)
