"""The attention kernels in examples/, against float64."""

import pytest
import torch

from attention import reference
from benchmarks import sass
from examples.hopper_attention import forward_kernel, hopper_attention
from examples.tiled_attention import tiled_attention
from fused_softmax.emulator.machine import ORDERS
from fused_softmax.runtime.spec import Prebuilt
from tests.support import assert_accurate, emulated, exhaustive_except

# Queries and keys: ragged ends, whole tiles, and if causal, rows and a whole tile that see no key.
LENGTHS = [(150, 333), (128, 128), (270, 70), (1, 1)]


def problem(queries, keys, dim, dtype):
    return [torch.randn(2, 2, n, dim).to(dtype).requires_grad_() for n in (queries, keys, keys)]


def formula(qkv, causal, dtype):
    out, lse = reference.attention(*(x.transpose(1, 2) for x in qkv), causal=causal, dtype=dtype)
    return out.transpose(1, 2), lse


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("arch", "dim"), [("sm_80", 64), ("sm_90a", 96), ("sm_86", 128), ("sm_80", 32)])
@exhaustive_except(
    dict(arch="sm_80", dim=64, dtype=torch.float16, causal=True),
    dict(arch="sm_90a", dtype=torch.bfloat16, causal=False),
)
def test_tiled_attention_and_its_gradients(poisoned, arch, dim, dtype, causal):
    for queries, keys in LENGTHS[:-1]:
        qkv = problem(queries, keys, dim, dtype)
        wide = [x.detach().double().requires_grad_() for x in qkv]
        dout, dlse = torch.randn_like(qkv[0]), torch.randn(2, 2, queries).to(dtype)

        def with_gradients(results, inputs, dout=dout, dlse=dlse):
            return *results, *torch.autograd.grad(results, inputs, (dout.to(results[0]), dlse.to(results[1])))

        with emulated(arch):
            actual = with_gradients(tiled_attention(*qkv, causal), qkv)
        exact = with_gradients(formula(wide, causal, torch.float64), wide)
        plain = with_gradients(formula(qkv, causal, dtype), qkv)
        for name, *results in zip(("out", "lse", "dq", "dk", "dv"), actual, exact, plain, strict=True):
            assert_accurate(*results, factor=3 if name[0] == "d" else 2, what=f"{name} at {queries}x{keys}")


@pytest.mark.parametrize("schedule", ORDERS)
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (96, torch.bfloat16), (128, torch.bfloat16)])
@exhaustive_except(dim=64, causal=True)
def test_hopper_attention(poisoned, dim, dtype, causal, schedule):
    for queries, keys in LENGTHS:
        qkv = problem(queries, keys, dim, dtype)
        with emulated("sm_90a", schedule):
            out = hopper_attention(*qkv, causal)
        assert_accurate(out, *(formula(qkv, causal, kind)[0] for kind in (torch.float64, dtype)))


@pytest.mark.parametrize("dim", [64, 128])
@exhaustive_except(dim=64)
def test_hopper_attention_does_not_spill(dim):
    assembly = sass.assemble(Prebuilt(forward_kernel(dim, "float16", True)), "sm_90a")
    assert assembly.spilled_bytes == 0 and "serialized" not in assembly.log


def test_tiled_attention_under_torch_func():
    def loss(q, k, v):
        return tiled_attention(q, k, v, causal=True)[0].float().square().sum()

    q, k, v = problem(9, 70, 64, torch.float16)
    samples = torch.stack([q, -q]).detach().requires_grad_()
    with emulated("sm_80", "forward"):  # in one order, so that dq's atomics give the same bits
        per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(0, None, None))(samples, k, v)
        (expected,) = torch.autograd.grad(loss(samples[0], k, v) + loss(samples[1], k, v), samples)
    assert torch.equal(per_sample, expected)


def test_tiled_attention_is_at_home_in_pytorch():
    def loss(q, k, v):
        return tiled_attention(2 * q, k, v, causal=True)[0].float().square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    with emulated("sm_80", "forward"):  # in one order, so that dq's atomics give the same bits
        torch.library.opcheck(tiled_attention, (*problem(9, 70, 64, torch.float16), True))
        for queries, keys in [(9, 70), (20, 33)]:
            qkv = problem(queries, keys, 64, torch.float16)
            results = [(y, *torch.autograd.grad(y, qkv)) for y in (compiled(*qkv), loss(*qkv))]
            torch.testing.assert_close(*results, rtol=0, atol=0)
