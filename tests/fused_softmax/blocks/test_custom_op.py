"""`custom_op`'s wiring. test_attention_examples.py runs it on kernels, and under torch.compile."""

import functools

import pytest
import torch
from torch import Tensor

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
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dx.backward()


def test_functions_that_do_not_fit_are_refused():
    def short(dy: Tensor, x: Tensor) -> Tensor: ...

    def keyword(x: Tensor, *, scale: float) -> Tensor: ...

    with pytest.raises(TypeError, match="has 2 parameters: give it 1 for the outputs' gradients, 3 for"):
        custom_op("tests::short", weighted, short)(torch.ones(1, requires_grad=True))
    with pytest.raises(TypeError, match="scale is keyword-only"):
        custom_op("tests::keyword", keyword, short)


def test_a_symbolic_size_that_picks_a_kernel_gets_the_remedy():
    pick = functools.cache(lambda size: None)

    def forward(x: Tensor) -> Tensor:
        pick(x.shape[-1])
        return x.clone()

    with pytest.raises(Exception, match=r"as int\(x.shape"):
        torch.library.opcheck(custom_op("tests::symbolic", forward), (torch.ones(5),))
