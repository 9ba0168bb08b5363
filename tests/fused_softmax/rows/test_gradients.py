from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import jvp
from torch.utils.checkpoint import checkpoint

from fused_softmax import log_softmax, logsumexp, reduce, softmax
from fused_softmax.reference import PYTORCH, masked_softmax
from tests.fused_softmax.rows.problems import assert_close_to_float64, for_every_dtype, on_both, ours, sample
from tests.support import (
    INF,
    assert_as_promised,
    assert_values,
    exhaustive,
    exhaustive_except,
    quick_for,
)

FUSED = ["softmax", "log_softmax", "logsumexp"]
BY_FORMULA = ["sum", "mean", "max", "min", "norm2", "var", "std", "cumsum"]


def gradients(function, grad, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def compare(function, formula, *inputs):
    grad = torch.randn_like(formula(*inputs))
    exact = gradients(formula, grad.double(), *(x.double() for x in inputs))
    for sides in zip(
        gradients(function, grad, *inputs), exact, gradients(formula, grad, *inputs), strict=True
    ):
        assert sides[0].dtype == sides[2].dtype
        assert_close_to_float64(*sides, factor=3, length=max(inputs[0].shape, default=1))


def check(op, x, dim=-1):
    compare(partial(ours, op, dim=dim), lambda x: PYTORCH[op](x, dim), x)


@for_every_dtype
@pytest.mark.parametrize("op", FUSED)
@exhaustive_except(dtype=torch.float32)
def test_fused_backward_in_every_dtype(poisoned, op, dtype):
    check(op, sample(op, (7, 1001), dtype))
    check(op, sample(op, (3, 300, 37), dtype), 1)


@on_both
@pytest.mark.parametrize(
    ("op", "shape", "dim", "dtype"),
    [
        ("softmax", (9, 1000), 1, torch.bfloat16),
        ("softmax", (3, 100, 40), 1, torch.float32),
        ("log_softmax", (9, 1000), 1, torch.float64),
        ("log_softmax", (2, 200_001), 1, torch.float32),
        ("logsumexp", (9, 100), 1, torch.float32),
    ],
)
@exhaustive_except(shape=[(9, 100), (9, 1000)])
@quick_for(op="softmax", dtype=torch.bfloat16)
def test_fused_backward_on_every_back_end(backend, op, shape, dim, dtype):
    check(op, sample(op, shape, dtype, backend.device), dim)


@on_both
@pytest.mark.parametrize("log", [False, True])
@exhaustive_except(backend="cpu")
def test_backward_through_every_option(backend, log):
    x, bias = backend.randn(3, 110, 100, dtype=torch.float32), backend.randn(110, 100, dtype=torch.float32)
    options = {"scale": 0.5, "mask": torch.rand(3, 1, 100, device=backend.device) > 0.3, "causal": True}
    compare(
        lambda x, bias: (log_softmax if log else softmax)(x, bias=bias, **options),
        lambda x, bias: masked_softmax(x, -1, log, bias=bias, **options),
        x,
        bias,
    )


def test_the_gradient_has_the_dtype_of_the_input():
    x = torch.randn(5, 100).bfloat16()
    compare(lambda x: softmax(x, dtype=torch.float32).to(x.dtype), lambda x: x.softmax(-1), x)


@pytest.mark.parametrize("op", [*FUSED, *BY_FORMULA])
@pytest.mark.parametrize(("shape", "dim"), [((3, 5), -1), ((3, 2, 4), 0)])
@exhaustive_except(shape=(3, 5))
def test_gradcheck(op, shape, dim):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert gradcheck(partial(ours, op, dim=dim), x, check_forward_ad=True)
    assert gradgradcheck(partial(ours, op, dim=dim), x, check_fwd_over_rev=True)


@pytest.mark.parametrize("function", [softmax, log_softmax])
@pytest.mark.parametrize(("scale", "bias_shape"), [(1, (2, 4, 3)), (0.3, (3,))])
@exhaustive
def test_gradcheck_with_options(function, scale, bias_shape):
    mask = torch.tensor([True, False, True])

    def finite(x, bias):
        return function(x, scale=scale, mask=mask, bias=bias, causal=True).clamp_min(-1e3)

    x, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4, 3), bias_shape]
    )
    assert gradcheck(finite, (x, bias)) and gradgradcheck(finite, (x, bias))
    assert gradcheck(partial(finite, x.detach()), bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", BY_FORMULA)
def test_reductions_have_pytorchs_gradients(op, dtype):
    x = sample(op, (7, 1001), dtype)
    x[0], x[1, :3], x[2, :3] = 0, 50, -50  # no length, and ties
    check(op, x)


@pytest.mark.parametrize("op", [*FUSED, "sum", "max", "prod", "cumsum"])
@pytest.mark.parametrize("shape", [(), (0, 5)])
def test_scalars_and_empty_tensors(op, shape):
    check(op, torch.randn(shape))
    compare_tangents(partial(ours, op), lambda x: PYTORCH[op](x, -1), torch.randn(shape))


def test_minus_infinity_gets_no_gradient():
    x = torch.tensor([0.0, -INF, 0.0])
    assert_values(gradients(logsumexp, None, x)[0], [0.5, 0, 0.5])
    assert_values(gradients(softmax, torch.tensor([1.0, 5, 0]), x)[0], [0.25, 0, -0.25])


def test_a_broadcast_gradient_and_checkpointing():
    compare(
        lambda x: checkpoint(log_softmax, x, use_reentrant=False).sum(-1),
        lambda x: x.log_softmax(-1).sum(-1),
        torch.randn(5, 100),
    )


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@exhaustive_except(backend="cpu")
def test_a_product_has_pytorchs_gradient_with_any_number_of_zeros(backend, dtype):
    x = sample("prod", (5, 300), dtype, backend.device)
    for count in range(1, 4):
        x[count, 7 : 7 + count] = 0
    check("prod", x)
    check("prod", x.T, 0)


def test_a_product_with_zeros_has_a_second_derivative():
    x = torch.randn(5, 4, dtype=torch.float64).triu().requires_grad_()
    assert gradcheck(partial(ours, "prod"), x) and gradgradcheck(partial(ours, "prod"), x)


def test_a_zero_cancels_a_product_that_overflows():
    x = torch.tensor([1e30, 0.0, 1e30, 1e30])
    assert_values(gradients(partial(ours, "prod"), None, x)[0], [0, INF, 0, 0])


def test_a_missing_gradient_is_an_error_rather_than_a_zero():
    result = ours("cumprod", torch.ones(2, 3, requires_grad=True))
    with pytest.raises(NotImplementedError, match=r"has no gradient: use torch\.cumprod"):
        result.sum().backward()


def test_positions_have_no_gradient():
    assert not reduce(torch.ones(2, 3, requires_grad=True), "argmax").requires_grad


def test_a_tangent_is_refused_by_a_product_scan_and_has_no_part_in_a_position():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.arange(3.0), torch.ones(3))
        assert reduce(dual, "argmax") == 2
        with pytest.raises(NotImplementedError, match="cumprod has no forward mode"):
            ours("cumprod", dual)


def compare_tangents(function, formula, *inputs):
    tangents = tuple(map(torch.randn_like, inputs))
    exact = jvp(formula, *(tuple(x.double() for x in each) for each in (inputs, tangents)))[1]
    actual, plain = (jvp(f, inputs, tangents)[1] for f in (function, formula))
    assert actual.dtype == inputs[0].dtype
    assert_as_promised(actual, exact, plain.to(actual.dtype), 3)


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", [*FUSED, *BY_FORMULA, "prod"])
@exhaustive_except(backend="cpu", dtype=torch.float32, op=["softmax", "logsumexp", "max", "std"])
def test_tangents_have_the_promised_accuracy(backend, op, dtype):
    x = sample(op, (7, 1001), dtype, backend.device)
    compare_tangents(partial(ours, op), lambda x: PYTORCH[op](x, -1), x)


@pytest.mark.parametrize("log", [False, True])
@exhaustive_except(log=True)
def test_tangents_through_every_option(poisoned, log):
    """Ten rows see no key, and the masked scores' tangents are NaN."""
    x, bias = torch.randn(3, 110, 100), torch.randn(110, 100)
    options = {"scale": 0.5, "mask": torch.rand(3, 1, 100) > 0.3, "causal": True}
    spoilt = torch.where(options["mask"], 1, torch.nan)
    compare_tangents(
        lambda x, bias: (log_softmax if log else softmax)(x * spoilt, bias=bias, **options),
        lambda x, bias: masked_softmax(x, -1, log, bias=bias, **options),
        x,
        bias,
    )
