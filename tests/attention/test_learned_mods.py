"""The gradients of the tensors that a score_mod captures."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attention import flash_attn_func, reference
from tests.attention.problems import dense, inputs, one_by_one, packed
from tests.support import Backend, assert_accurate, exhaustive_except, on

CPU = Backend("cpu")


def check(tensors, mod_of, captured, attend=dense, formula=reference.attention, **options):
    """`mod_of(*captured)` is the score_mod."""
    dout = torch.randn_like(tensors[0])

    def gradients(attend, dtype, /, **more):
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in (*tensors, *captured)]
        out = attend(*leaves[:3], score_mod=mod_of(*leaves[3:]), **options, **more)[0]
        return torch.autograd.grad(out, leaves, dout.to(out.dtype))

    exact, plain = (gradients(formula, dtype, dtype=dtype) for dtype in (torch.float64, dout.dtype))
    for number, results in enumerate(zip(gradients(attend, None), exact, plain, strict=True)):
        assert_accurate(*results, 3, f"gradient {number}")


def table_and_slopes(table, slopes):
    return lambda s, b, h, i, j: s * slopes[h].sigmoid() + table[h, i - j] - slopes[h] * (i - j).abs() / 99


@pytest.mark.parametrize("lengths", [None, [(150, 170), (0, 9), (70, 33)]], ids=["dense", "packed"])
@exhaustive_except(backend=["cpu", "sm_90a"], lengths=None)
def test_a_relative_position_table_and_slopes(backend, lengths):
    captured = backend.randn(400, 4).T, backend.randn(4, dtype=torch.float32)
    ways = (packed(lengths), one_by_one(reference.attention, lengths)) if lengths else ()
    check(inputs(backend, 150, 170, heads=4, batch=3), table_and_slopes, captured, *ways, causal=True)


WAYS_TO_READ = {
    "derived": lambda x: lambda s, b, h, i, j: s + (2 * x).T[j, i],
    "embedding": lambda x: lambda s, b, h, i, j: s + F.embedding(i, x)[..., 4] * x[1:][h, b].detach() * j,
    "several loads": lambda x: (
        lambda s, b, h, i, j: x[0, 0] * torch.tanh(s / x[0, 0]) + torch.where(i > j, x[i, 0], x[0, j])
    ),
    "float64": lambda x: lambda s, b, h, i, j: s + x.double()[i, j].sin() + (x[j % 9, 2] > 0),
}


@pytest.mark.parametrize("way", WAYS_TO_READ)
@exhaustive_except(way="several loads")
def test_ways_to_read_a_tensor(way):
    check(inputs(CPU, 20, 30, batch=2), WAYS_TO_READ[way], [torch.randn(20, 30) + 3])


def test_only_what_needs_a_gradient_and_affects_a_score_gets_one():
    q, k, v = inputs(CPU, 20, 30)
    frozen, learned, masking = torch.randn(30), *(torch.randn(30, requires_grad=True) for _ in range(2))

    def mod(s, b, h, i, j):
        with torch.no_grad():
            held = learned[j]
        return s + frozen[j] + learned[j] * held

    out = flash_attn_func(q, k, v, score_mod=mod, mask_mod=lambda b, h, i, j: masking[j] > -1)
    expected = flash_attn_func(
        q, k, v, attn_mask=(frozen + learned * learned.detach()).where(masking > -1, -torch.inf)
    )
    grads = torch.autograd.grad(out.square().sum(), (learned, masking))
    torch.testing.assert_close(grads, (*torch.autograd.grad(expected.square().sum(), learned), masking * 0))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_on_the_cpu_it_is_repeatable_however_the_work_is_divided(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    tensors, captured = inputs(CPU, 130, 40, heads=4, batch=11), (torch.randn(4, 400), torch.randn(4))
    check(tensors, table_and_slopes, captured, causal=True)
    leaves = [x.requires_grad_() for x in captured]
    out = flash_attn_func(*tensors, score_mod=table_and_slopes(*leaves))
    assert all(
        map(torch.equal, *(torch.autograd.grad(out, leaves, out, retain_graph=True) for _ in range(2)))
    )


@on("sm_90a")
def test_a_gpu_refuses_to_make_it_deterministic(backend):
    leaves = backend.randn(4, 400).requires_grad_(), backend.randn(4, dtype=torch.float32)
    out = flash_attn_func(*inputs(backend, 9, 9), score_mod=table_and_slopes(*leaves), deterministic=True)
    with pytest.raises(NotImplementedError, match="is not deterministic: learn the bias through attn_mask"):
        out.sum().backward()
