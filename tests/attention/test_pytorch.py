"""Life inside PyTorch: opcheck, torch.compile and autocast."""

import pytest
import torch

from attention import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    merge_attention_states,
    ops,
)
from attention.options import Lengths, Mask, Score
from attention.problem import Problem, arguments_of
from tests.attention.problems import boundaries
from tests.support import exhaustive, opcheck


@pytest.fixture(autouse=True)
def one_graph_for_all_sizes():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def problem(requires_grad=False):
    shapes = (2, 5, 4, 32), (2, 9, 2, 32), (2, 9, 2, 16), (1, 4, 5, 9), (4,)
    q, k, v, bias, sink = (torch.randn(shape, requires_grad=requires_grad) for shape in shapes)
    return arguments_of(Problem(q, k, v, Lengths(5, 9), Mask(left=3, attn_mask=bias), Score(0.1, sink=sink)))


def test_opcheck_of_training():
    opcheck(ops.attention, **problem(requires_grad=True))
    opcheck(ops.attend, **problem(requires_grad=True), num_splits=0)
    saved = dict(zip(ops.Results._fields, ops.attention(**problem()), strict=True))
    upstream = {"dout": saved["out"], "dlse": saved["lse"]}
    opcheck(
        ops.attention_backward,
        **problem(),
        **saved,
        **upstream,
        record="dmask",
        learned="",
        has_all_keys=True,
    )
    outs, lses = (torch.stack([x, x / 2]).requires_grad_() for x in upstream.values())
    opcheck(ops.merge, outs=outs, lses=lses)


@pytest.mark.parametrize("angles", [None, torch.ones(9, 4)], ids=["plain", "rotary"])
def test_opcheck_of_serving(angles):
    cached = problem() | {"cache_seqlens": torch.tensor([0, 4], dtype=torch.int32)}
    new = {"new_k": cached["k"][:, :1] + 1, "new_v": cached["v"][:, :1] + 1, "cos": angles, "sin": angles}
    opcheck(ops.inference_with_append, **cached, **new, interleaved=True, num_splits=2, rotary_seqlens=None)
    opcheck(ops.inference, **cached, num_splits=2)


def assert_trains_alike(function, calls):
    graph = compiled(function)
    for arguments in calls:
        results = []
        for version in (graph, function):
            torch.manual_seed(1)
            out = version(*arguments)
            leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
            results.append((out, *torch.autograd.grad(out.square().sum(), leaves)))
        torch.testing.assert_close(*results)


def test_training_compiles():
    def function(x, bias, sink):
        options = {"attn_mask": bias, "learnable_sink": sink, "return_lse": True}
        options |= {"softcap": 5.0, "alibi_slopes": torch.arange(4) / 99}
        near = flash_attn_func(x, x * 2, x, 0.25, causal=True, window_size=(9, 0), **options)
        far = flash_attn_func(x, x, x * 3, return_lse=True)
        return merge_attention_states([near[0], far[0]], [near[1], far[1]])[0]

    def arguments(batch, length):
        return [torch.randn(shape, requires_grad=True) for shape in ((batch, length, 4, 32), (length,), (4,))]

    assert_trains_alike(function, [arguments(2, 9), arguments(3, 130)])


def test_packed_training_compiles():
    def function(x, edges, longest):
        return flash_attn_varlen_func(x, x * 2, x, edges, edges, longest, longest, causal=True)

    def arguments(*lengths):
        return torch.randn(sum(lengths), 4, 32, requires_grad=True), boundaries(lengths, "cpu"), max(lengths)

    assert_trains_alike(function, [arguments(3, 7), arguments(70, 0, 5, 99)])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=exhaustive)])
@torch.no_grad()
def test_a_decode_loop_compiles_and_updates_the_cache(backend):
    def step(x, k_cache, v_cache, lengths):
        return flash_attn_with_kvcache(x, k_cache, v_cache, x * 2, x + 1, cache_seqlens=lengths, causal=True)

    graph = compiled(step, backend)
    for batch, capacity in [(2, 9), (3, 130)]:
        ours, expected = ([torch.zeros(batch, capacity, 4, 32) for _ in "kv"] for _ in range(2))
        for length in range(3):
            x, lengths = torch.randn(batch, 1, 4, 32), torch.arange(batch, dtype=torch.int32) + length
            assert torch.equal(graph(x, *ours, lengths), step(x, *expected, lengths))
        assert all(map(torch.equal, ours, expected)) and ours[0].any()


def test_autocast():
    x, cache = torch.randn(2, 9, 4, 32, requires_grad=True), torch.zeros(2, 9, 4, 32, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        out = flash_attn_func(x, x.bfloat16(), x)
        decoded = flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=0)
        out.sum().backward()
    assert torch.equal(out, flash_attn_func(*[x.bfloat16()] * 3))
    assert torch.equal(cache, x.bfloat16())
    assert (decoded.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
