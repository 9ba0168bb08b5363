"""`torch.func`'s transforms give PyTorch's results, or are refused by name."""

import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_softmax
from attention import flash_attn_func, flash_attn_with_kvcache
from tests.support import ONE_GPU, exhaustive_except, on, quick_for
from tests.transforms.functions import FUNCTIONS, assert_agree, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
DIFFERENTIABLE = {name: function for name, function in FUNCTIONS.items() if function.has_gradient}
differentiable = pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)


def gradients(function, count):
    return grad(lambda *arguments: function(*arguments).asinh().sum(), tuple(range(count)))


def mapped_at_random(function, rng, size=3, skip=0.4, **sizes):
    """Arguments and `in_dims`, of which one at least is not None, and the arguments of each call."""
    calls = [function.arguments(b=batch, **sizes) for batch in [rng.choice([1, 2])] * size]
    dims = [None if rng.random() < skip else rng.randint(0, x.dim()) for x in calls[0]]
    at = rng.randrange(len(dims))
    dims[at] = dims[at] or 0
    calls = [[(calls[0] if dim is None else own)[i] for i, dim in enumerate(dims)] for own in calls]
    stacked = [xs[0] if dim is None else torch.stack(xs, dim) for dim, *xs in zip(dims, *calls, strict=True)]
    return stacked, tuple(dims), calls


def looped(function, dims, size=3):
    """PyTorch's own vmap refuses some of these functions."""

    def call(i, arguments):
        return function(
            *(x if dim is None else x.select(dim, i) for x, dim in zip(arguments, dims, strict=True))
        )

    return lambda *arguments: torch.stack([call(i, arguments) for i in range(size)])


@differentiable
def test_grad(function):
    arguments = function.arguments()
    assert_agree(
        gradients(function.ours, len(arguments))(*arguments), with_gradients(function.theirs, arguments)[1:]
    )


@every_function
def test_vmap_and_autograd_through_it(function):
    rng = random.Random(0)
    for _ in range(4):
        stacked, dims, _ = mapped_at_random(function, rng, skip=0.4 * function.has_gradient)
        both = vmap(function.ours, dims), looped(function.theirs, dims)
        assert_agree(*(with_gradients(f, stacked, function.has_gradient) for f in both))


@differentiable
def test_per_sample_gradients(function):
    rng = random.Random(1)
    for _ in range(4):
        stacked, dims, calls = mapped_at_random(function, rng)
        each = [with_gradients(function.theirs, arguments)[1:] for arguments in calls]
        actual = vmap(gradients(function.ours, len(dims)), dims)(*stacked)
        assert_agree(actual, tuple(map(torch.stack, zip(*each, strict=True))))


@differentiable
def test_grad_of_vmap_and_jacobians(function):
    stacked, dims, (arguments, *_) = mapped_at_random(function, random.Random(2))
    expected = with_gradients(looped(function.theirs, dims), stacked)[1:]
    assert_agree(gradients(vmap(function.ours, dims), len(dims))(*stacked), expected)
    assert_agree(
        *(jacrev(lambda *xs, f=f: f(*xs).flatten()[:3], len(dims) - 1)(*arguments) for f in function[:2])
    )


@on(*ONE_GPU)
def test_per_sample_gradients_on_a_gpu(backend):
    for function in (FUNCTIONS["flash"], FUNCTIONS["cross_entropy mean"]):
        stacked, dims, _ = mapped_at_random(function, random.Random(3), d=64)
        with torch.device(backend.device):
            stacked = [x.to(backend.device) for x in stacked]
            actual = vmap(gradients(function.ours, len(dims)), dims)(*stacked)[0]
            assert_agree(
                actual, looped(lambda *x, f=function: with_gradients(f.theirs, x)[1], dims)(*stacked)
            )


def forward_modes(function, arguments, tangents):
    """The tangent by `jvp`, by dual tensors, and from inside another `jvp`."""
    one = torch.ones(())

    def f(*arguments):
        return function(*arguments).float()  # it may give indices

    def inner(*arguments):
        return jvp(lambda y: y * f(*arguments), (one,), (one,))[1]

    def by_duals():
        with forward_ad.dual_level():
            result, tangent = forward_ad.unpack_dual(f(*map(forward_ad.make_dual, arguments, tangents)))
            return result, torch.zeros_like(result) if tangent is None else tangent

    return [lambda: jvp(f, arguments, tangents), by_duals, lambda: jvp(inner, arguments, tangents)]


def second_derivatives(f, arguments, tangents):
    """A Hessian-vector product in each order of the two modes. Only the first needs no forward mode."""
    first = gradients(f, len(arguments))

    def along(grads):
        return sum((each * tangent).sum() for each, tangent in zip(grads, tangents, strict=True))

    def by_create_graph():
        leaves = [x.detach().requires_grad_() for x in arguments]
        grads = torch.autograd.grad(f(*leaves).asinh().sum(), leaves, create_graph=True)
        return torch.autograd.grad(along(grads), leaves)

    def by_duals():
        leaves = [x.detach().requires_grad_() for x in arguments]
        with forward_ad.dual_level():
            loss = f(*map(forward_ad.make_dual, leaves, tangents)).asinh().sum()
            return [forward_ad.unpack_dual(each).tangent for each in torch.autograd.grad(loss, leaves)]

    def tangent(*arguments):
        return jvp(lambda *x: f(*x).asinh().sum(), arguments, tangents)[1]

    return [
        by_create_graph,
        by_duals,
        lambda: jvp(first, arguments, tangents)[1],
        lambda: grad(tangent, tuple(range(len(arguments))))(*arguments),
    ]


def assert_right_or_refused(function, ways, supported, refusal):
    """Each of `ways` that is `supported` gives what the first gives for the formula."""
    arguments = tuple(function.arguments())
    tangents = tuple(map(torch.randn_like, arguments))
    for way, is_supported in zip(ways(function.ours, arguments, tangents), supported, strict=True):
        if is_supported:
            with sdpa_kernel(SDPBackend.MATH):  # PyTorch's other back ends have neither kind of derivative
                expected = ways(function.theirs, arguments, tangents)[0]()
            assert_agree(way(), expected)
        else:
            with pytest.raises(NotImplementedError, match=refusal):
                way()


# Each kind of derivative is a kernel of its own, so the usual tier leaves out similar functions.
SIMILAR = {
    "cross_entropy sum",
    "cross_entropy with predictions",
    "kl_divergence",
    "kl_divergence of hidden states",
    "linear_cross_entropy none",
    "token_log_probs",
    "token_log_probs of hidden states",
    "token_log_probs with predictions",
    "token sink",
    "mods",
    "flex",
    "varlen",
    "sdpa with a bias",
    "layer",
    "causal layer",
}


@pytest.mark.parametrize("name", FUNCTIONS)
@exhaustive_except(name=[name for name in FUNCTIONS if name not in SIMILAR])
@quick_for(name=["softmax", "cross_entropy mean", "flash"])
def test_forward_mode_is_right_at_any_depth_or_refused(name):
    function = FUNCTIONS[name]
    assert_right_or_refused(function, forward_modes, [function.has_forward_mode] * 3, "jvp")


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@exhaustive_except(name=[name for name in DIFFERENTIABLE if name not in SIMILAR])
def test_second_derivatives_are_right_or_refused(name):
    function = FUNCTIONS[name]
    has_both = function.has_second_derivative and function.has_forward_mode
    supported = [function.has_second_derivative, *[has_both] * 3]
    assert_right_or_refused(function, second_derivatives, supported, "jvp|no second derivative|only a first")


def test_what_has_no_gradient_is_refused_under_vmap_too():
    x, rows = torch.randn(1, 3, 2, 8), torch.rand(4, 2)
    for f, message in [
        (
            lambda weight: fused_softmax.cross_entropy(rows, rows.argmax(1), weight),
            "weight requires a gradient",
        ),
        (lambda factor: flash_attn_with_kvcache(x * factor[:, None], x, x), "no backward"),
    ]:
        with pytest.raises((NotImplementedError, ValueError), match=message):
            gradients(vmap(f), 1)(rows)


def test_dropout_follows_vmaps_randomness():
    x = torch.randn(1, 9, 2, 8).expand(2, -1, -1, -1, -1)
    same, different = (
        vmap(lambda x: flash_attn_func(x, x, x, 0.5), randomness=r)(x) for r in ("same", "different")
    )
    assert torch.equal(*same) and not torch.equal(*different)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda x: flash_attn_func(x, x, x, 0.5))(x)


def test_vmap_over_scalars_nothing_and_one_cache():
    assert_agree(vmap(fused_softmax.softmax)(torch.randn(3)), torch.ones(3))
    for name in ("flash", "mods", "softmax"):
        arguments = FUNCTIONS[name].arguments()
        none = vmap(FUNCTIONS[name].ours)(*(x[None][:0] for x in arguments))
        assert none.shape == (0, *FUNCTIONS[name].ours(*arguments).shape)
    cache = torch.zeros(1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="every call would write to one k"):
        vmap(lambda x: flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=0))(
            torch.ones(3, 1, 1, 2, 8)
        )


def test_autograds_own_batching_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="is_grads_batched"):
        torch.autograd.functional.jacobian(
            lambda x: flash_attn_func(x, x, x), torch.ones(1, 2, 1, 8), vectorize=True
        )
