import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from attention import scaled_dot_product_attention
from tests.attention.problems import scalars
from tests.support import assert_accurate, assert_values, exhaustive_except, quick, quick_for


def check(*tensors, **options):
    """With the gradient of each floating-point tensor, and without any. PyTorch's in float64 is exact."""
    dout = torch.randn_like(formula(*tensors, **options))

    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]
        out = function(*leaves, **options)
        with torch.no_grad():
            inferred = function(*leaves, **options)
        return (
            out,
            inferred,
            *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], dout.to(dtype)),
        )

    ours, plain = (results(function, dout.dtype) for function in (scaled_dot_product_attention, formula))
    exact = results(F.scaled_dot_product_attention, torch.float64)
    for number, sides in enumerate(zip(ours, exact, plain, strict=True)):
        assert (sides[0].shape, sides[0].dtype) == (sides[1].shape, sides[2].dtype)
        assert_accurate(*sides, 2 if number < 2 else 3, f"result {number}")


def formula(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (200, 70), (3, 90)])
@exhaustive_except(backend=["cpu", "sm_80"])
@quick_for(backend="cpu")
def test_causal_is_aligned_at_the_top_left(backend, queries, keys):
    check(
        backend.randn(1, 4, queries, 64), *backend.randn(2, 1, 2, keys, 64), is_causal=True, enable_gqa=True
    )


@exhaustive_except(backend=["cpu", "sm_80"])
def test_known_values(backend):
    q, v = (scalars(backend, values).transpose(1, 2) for values in ([0, 0], [1, 2, 3, 4, 5]))
    for options, expected in [
        ({"is_causal": True}, [1, 1.5]),
        ({"attn_mask": causal_upper_left(2, 5)}, [1, 1.5]),
        ({"attn_mask": causal_lower_right(2, 5)}, [2.5, 3]),
    ]:
        assert_values(scaled_dot_product_attention(q, v, v, **options)[0, 0, :, 0], expected)


def test_masks_with_more_leading_dimensions(poisoned):
    q, k, v = torch.randn(3, 2, 3, 2, 70, 32)
    check(q, k[0], v[:, :1], torch.randn(3, 1, 70, 70), scale=0.1)
    check(q, k, v, torch.rand(2, 1, 2, 1, 70) > 0.3)


def test_random_broadcasts_give_the_bits_of_one_head_at_a_time(poisoned):
    rng = random.Random(0)

    def sample(leading, *rest):
        sizes = [rng.choice([1, size, size]) for size in leading[rng.choice([0, 0, len(leading) // 2]) :]]
        return torch.randn(*sizes, *rest)

    for _ in range(100):
        leading = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 4))]
        queries, keys = rng.choice([5, 40]), rng.randint(30, 120)
        tensors = [sample(leading, *rest) for rest in ((queries, 32), (keys, 32), (keys, 48))]
        mask = sample((tensors[0] @ tensors[1].mT).shape[:-2], rng.choice([1, queries]), keys)
        tensors += rng.choice([[], [mask], [mask > -1]])
        out = scaled_dot_product_attention(*tensors)
        assert out.shape == F.scaled_dot_product_attention(*tensors).shape
        for index in itertools.product(*map(range, out.shape[:-2])):
            head = (x.expand(*out.shape[:-2], -1, -1)[index] for x in tensors)
            assert torch.equal(out[index], scaled_dot_product_attention(*head))


def test_keys_and_values_may_be_grouped_differently():
    q, k, v = (torch.randn(2, heads, 30, 32) for heads in (12, 2, 3))
    repeated = scaled_dot_product_attention(q, k.repeat_interleave(6, 1), v.repeat_interleave(4, 1))
    assert torch.equal(scaled_dot_product_attention(q, k, v, enable_gqa=True), repeated)


@pytest.mark.parametrize(
    "shapes", [[(0, 2, 5, 8)] * 3, [(2, 0, 8), (2, 5, 8), (2, 5, 8)], [(5, 8), (0, 8), (0, 8)]]
)
def test_empty_tensors(poisoned, shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    assert torch.equal(scaled_dot_product_attention(*tensors), F.scaled_dot_product_attention(*tensors))


def test_dropout_drops_and_rescales():
    out = scaled_dot_product_attention(torch.zeros(99, 8), torch.zeros(64, 8), torch.eye(64), dropout_p=0.25)
    assert_values(out.unique(), [0, 1 / 48])
    assert 0.22 < (out == 0).float().mean() < 0.28


def test_the_result_is_laid_out_like_the_query():
    x = torch.randn(2, 30, 4, 16)
    assert scaled_dot_product_attention(x, x, x).is_contiguous()
    assert scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x.chunk(2, -1)[0],
        lambda x: x[:, :, :7, :16],
        lambda x: x[:1, :, :, :16].expand(3, -1, -1, -1),
        lambda x: x[:, :1, :, :16].expand(-1, 4, -1, -1),
        lambda x: x[0, :, :, :16].transpose(0, 1),
    ],
)
def test_a_part_of_a_tensor_gives_a_result_that_can_be_viewed(part):
    q = part(torch.randn(2, 4, 9, 32))
    expected = F.scaled_dot_product_attention(q, q, q).view(-1, 16)
    torch.testing.assert_close(scaled_dot_product_attention(q, q, q).view(-1, 16), expected)


@quick
def test_it_compiles():
    def attend(q, mask):
        return scaled_dot_product_attention(q, q[:, :2], q[:, 2:], mask, is_causal=True, enable_gqa=True)

    graph = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, length in [(3, 9), (5, 70)]:
            q, mask = torch.randn(batch, 4, length, 32, requires_grad=True), torch.randn(length, length)
            torch.testing.assert_close(*(torch.autograd.grad(f(q, mask).sum(), q) for f in (graph, attend)))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(8,), (5, 8), (5, 8)], r"query must be \(..., seq, dim\)"),
        ([(4, 5, 8), (2, 5, 8), (2, 5, 8)], "unless enable_gqa=True"),
        ([(2, 1, 5, 8), (3, 1, 5, 8), (3, 1, 5, 8)], "leading sizes"),
        ([(5, 8), (5, 9), (5, 8)], "key must have q's head dimension 8"),
        ([(5, 8), (5, 8), (5, 8), (2, 5, 5)], "attn_mask must broadcast"),
    ],
)
@quick
def test_refusals(shapes, message):
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(*map(torch.ones, shapes))
