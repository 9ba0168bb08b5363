"""`custom_op`'s wiring. test_attention_examples.py runs it on kernels, and under torch.compile."""

import functools

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from fused_softmax import custom_op
from tests.support import quick

pytestmark = quick


def weighted(x: Tensor, weight: Tensor | None = None, scale: float = 2.0) -> Tensor:
    return x * scale if weight is None else x * weight * scale


def weighted_backward(dy: Tensor, x: Tensor, weight: Tensor | None, scale: float, y: Tensor) -> Tensor:
    return dy * y / x


@pytest.fixture(scope="module")
def operation():
    return custom_op("tests::weighted", weighted, weighted_backward)


@pytest.mark.parametrize(
    ("rest", "slope"), [((), 2.0), ((torch.tensor([4.0]),), 8.0), ((None, 0.5), 0.5)], ids=str
)
def test_defaults_optional_tensors_and_outputs_reach_backward(operation, rest, slope):
    x = torch.tensor([3.0], requires_grad=True)
    assert torch.autograd.grad(operation(x, *rest), x)[0].item() == slope
    torch.library.opcheck(operation, (x, *rest))


def test_a_gradient_that_backward_lacks_is_an_error(operation):
    x, weight = (torch.ones(1, requires_grad=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="no gradient for weight"):
        operation(x, weight).backward()
    (dx,) = torch.autograd.grad(operation(x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="weighted has no second derivative"):
        dx.backward()


def test_functions_that_do_not_fit_are_refused():
    def short(dy: Tensor, x: Tensor) -> Tensor: ...

    def keyword(x: Tensor, *, scale: float) -> Tensor: ...

    with pytest.raises(TypeError, match="has 2 parameters: give it 1 for the outputs' gradients, 3 for"):
        custom_op("tests::short", weighted, short)(torch.ones(1, requires_grad=True))
    with pytest.raises(TypeError, match="scale is keyword-only"):
        custom_op("tests::keyword", keyword, short)

    def listed(xs: list[Tensor]) -> Tensor: ...

    with pytest.raises(TypeError, match="list of tensors"):
        custom_op("tests::listed", listed)


def test_a_symbolic_size_that_picks_a_kernel_gets_the_remedy():
    pick = functools.cache(lambda size: None)

    def forward(x: Tensor) -> Tensor:
        pick(x.shape[-1])
        return x.clone()

    with pytest.raises(Exception, match=r"as int\(x.shape"):
        torch.library.opcheck(custom_op("tests::symbolic", forward), (torch.ones(5),))


def best(x: Tensor, weight: Tensor, scale: float = 2.0) -> tuple[Tensor, Tensor]:
    """Like a kernel, it takes one rank, and no transform can see into it."""
    assert x.dim() == weight.dim() == 1
    y = x.detach().numpy() ** 2 * weight.detach().numpy() * scale
    return torch.tensor(y.argmax()), torch.from_numpy(y)


def best_backward(
    dat: Tensor, dy: Tensor, x: Tensor, weight: Tensor, scale: float, at: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    dy, x, weight, y = (each.detach().numpy() for each in (dy, x, weight, y))
    return torch.from_numpy(2 * dy * y / x), torch.from_numpy(dy * y / weight)


def best_formula(x, weight):
    y = x**2 * weight * 2.0
    return y.argmax(), y


def total(f):
    return lambda x, weight: f(x, weight)[1].sin().sum()


def values(f):
    return lambda x, weight: f(x, weight)[1]


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f, x, w: grad(total(f), BOTH)(x[0, 0], w),
    "vjp": lambda f, x, w: vjp(values(f), x[0, 0], w)[1](x[1, 0]),
    "jacrev": lambda f, x, w: jacrev(values(f), BOTH)(x[0, 0], w),
    "vmap": lambda f, x, w: vmap(f, in_dims=(1, None))(x[0].T, w),
    "vmap of vmap": lambda f, x, w: vmap(vmap(f, (0, None)), (1, 0))(x, x[0]),
    "vmap of grad": lambda f, x, w: vmap(grad(total(f), BOTH), (0, None))(x[0], w),
    "grad of vmap": lambda f, x, w: grad(lambda *a: vmap(total(f), (0, None))(*a).sum(), BOTH)(x[0], w),
    "vmap of jacrev": lambda f, x, w: vmap(jacrev(values(f)), (0, None))(x[0], w),
    "an outer grad": lambda f, x, w: grad(lambda x: grad(lambda s: s * total(f)(x, w))(w[0]))(x[0, 0]),
}


@pytest.fixture(scope="module")
def opaque():
    return custom_op("tests::best", best, best_backward)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_torch_func(opaque, name):
    x, weight = torch.randn(2, 3, 4, dtype=torch.float64), torch.randn(4, dtype=torch.float64)
    torch.testing.assert_close(*(TRANSFORMS[name](f, x, weight) for f in (opaque, best_formula)))


def test_vmap_of_nothing(operation):
    assert vmap(operation)(torch.ones(0, 3)).shape == (0, 3)


def with_tangent(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "transform", [lambda f, x: jvp(f, (x,), (x,)), lambda f, x: jacfwd(f)(x), with_tangent]
)
def test_forward_mode_is_refused(operation, transform):
    for f in (operation, custom_op("tests::forward_only", weighted)):
        with pytest.raises(NotImplementedError, match="x has a forward-mode tangent"):
            transform(f, torch.ones(3))


def test_a_derivative_that_does_not_exist_is_refused_under_torch_func(operation):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(grad(operation))(torch.tensor(3.0))
    with pytest.raises(NotImplementedError, match="give custom_op a backward"):
        grad(custom_op("tests::forward_only", weighted))(torch.tensor(3.0))


def test_keywords_and_a_rule_of_ones_own_under_vmap():
    def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
        return x * scale * x.dim()

    operation = custom_op("tests::scaled", scaled)
    x = torch.ones(2, 1, requires_grad=True)
    assert vmap(functools.partial(operation, scale=3.0))(x).tolist() == [[3.0], [3.0]]
    operation.register_vmap(lambda info, dims, x: (operation(x), dims[0]))
    assert vmap(operation)(x).tolist() == [[2.0], [2.0]]


def test_an_operation_can_be_defined_again():
    def halved(dy: Tensor, x: Tensor, weight: Tensor | None, scale: float, y: Tensor) -> Tensor:
        return dy / 2

    for backward, slope in [(weighted_backward, 2.0), (halved, 0.5)]:
        assert grad(custom_op("tests::again", weighted, backward))(torch.tensor(3.0)) == slope
