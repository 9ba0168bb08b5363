import pytest
import torch

from attention import merge_attention_states, reference
from tests.attention.problems import dense, inputs, random_gradients, with_gradients
from tests.support import INF, NAN, assert_accurate, assert_values, quick_for


def in_parts(q, k, v, attend=dense, merge=merge_attention_states):
    parts = [
        attend(q, keys, values)
        for keys, values in zip(*(x.split([50, 0, 1, 39], 1) for x in (k, v)), strict=True)
    ]
    return merge(*zip(*parts, strict=True))


def test_the_parts_give_the_whole_and_its_gradients(backend):
    tensors = q, _, v = inputs(backend, 37, 90, batch=2)
    upstream = random_gradients(q, v)
    actual = with_gradients(in_parts, tensors, {}, *upstream)
    exact, plain = (
        with_gradients(reference.attention, tensors, {"dtype": dtype}, *upstream, dtype)
        for dtype in (torch.float64, q.dtype)
    )
    for name, result in actual.items():
        assert_accurate(result, exact[name], plain[name], 3 if name.startswith("d") else 2, name)


@pytest.mark.parametrize("dim", [1, 100, 256])
@quick_for(backend="cpu")
def test_stacked_packed_states(backend, dim):
    outs, lses = backend.randn(5, 3, 7, dim).transpose(1, 2), backend.randn(5, 3, 7, dtype=torch.float32) * 9
    out, lse = merge_attention_states(outs, lses)
    exact, plain = (
        (lses.to(t).softmax(0).mT[..., None].to(x.dtype) * x).sum(0)
        for t, x in ((torch.float64, outs.double()), (torch.float32, outs))
    )
    assert_accurate(out, exact, plain)
    assert_accurate(lse, lses.double().logsumexp(0), lses.logsumexp(0))


@pytest.mark.parametrize(("lses", "out", "lse"), [([-INF, -INF], 0, -INF), ([-INF, 1e30], 3, 1e30)])
def test_an_empty_state_counts_for_nothing_whatever_its_output(backend, lses, out, lse):
    states = backend.tensor([NAN, 3]).view(2, 1, 1, 1), backend.tensor(lses, torch.float32).view(2, 1, 1)
    merged = merge_attention_states(*(x.requires_grad_() for x in states))
    assert_values(merged[0], out)
    assert_values(merged[1], lse)
    for grad in torch.autograd.grad(merged, states, [torch.ones_like(x) for x in merged]):
        assert_values(grad.flatten(), [0, out / 3])


def test_gradients_beside_a_large_lse():
    outs = torch.ones(2, 1, 1, 1, requires_grad=True)
    merge_attention_states(outs, torch.full((2, 1, 1), 1e9))[0].backward()
    assert_values(outs.grad, 0.5)
