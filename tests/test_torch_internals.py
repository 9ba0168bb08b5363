"""What fused_softmax/torch_internals.py assumes of PyTorch's private API, which any release may change."""

import re
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fused_softmax import reduce, torch_internals
from fused_softmax.rows.api import functional
from fused_softmax.runtime.pytorch.dispatch import is_plain, plans
from fused_softmax.torch_internals import direct_apply, is_observed
from tests.support import ROOT

X = torch.randn(3, 4)


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def inside(context):
    def run(function):
        with context():
            function(X)

    return run


OBSERVERS = {
    "function mode": inside(Functions),
    "dispatch mode": inside(Operators),
    "fake tensor mode": inside(lambda: torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)),
    "profiler": inside(torch.profiler.profile),
    "vmap": lambda function: torch.vmap(function)(X),
    "grad": lambda function: torch.func.grad(function)(X),
    "functionalize": lambda function: torch.func.functionalize(function)(X),
    "jit.trace": lambda function: torch.jit.trace(function, X, check_trace=False),
    "compile": lambda function: torch.compile(function, backend="eager", fullgraph=True)(X),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("observer", OBSERVERS)
def test_every_observer_shows(observer):
    if observer == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has dropped it")
    seen = []
    OBSERVERS[observer](lambda x: seen.append(is_observed()) or x.sum())
    assert seen == [True] and not is_observed()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_usual_contexts_are_no_observers(context):
    with context():
        assert not is_observed() and is_plain(X.clone())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        *(torch._neg_view, torch._to_functional_tensor, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: torch._add_batch_dim(x, 0, 1),
        lambda x: torch.nested.nested_tensor([x, x]),
        lambda x: x.to("meta")[1:],
        lambda x: x.as_subclass(type("Subclass", (torch.Tensor,), {})),
        torch.Tensor.tolist,
    ],
)
def test_only_a_plain_tensor_takes_a_plain_ones_plan(convert):
    assert is_plain(X) and is_plain(torch.nn.Parameter(X)) and not is_plain(convert(X))
    reduce(X, "max")
    plans.update(dict.fromkeys(plans, lambda _: pytest.fail("it ran the plain tensor's plan")))
    with mock.patch.object(functional, "check_floats", side_effect=LookupError), pytest.raises(LookupError):
        reduce(convert(X), "max")


def test_a_lazy_tensor_gets_its_own_values():
    highest = reduce(X, "max")
    assert torch.equal(reduce(torch._neg_view(-X), "max"), highest)
    assert not reduce(torch._efficientzerotensor(X.shape), "max").any()


@pytest.mark.parametrize(
    ("is_on", "context"),
    [
        (torch_internals.is_autocasting, lambda: torch.autocast("cpu")),
        (torch_internals.is_forward_ad, forward_ad.dual_level),
    ],
)
def test_the_switches_show(is_on, context):
    with context():
        assert is_on()
    assert not is_on()


def test_a_direct_apply_records_the_gradient():
    x, double = X.clone().requires_grad_(), direct_apply("Double", *[lambda ctx, x: 2 * x] * 2)
    assert torch.equal(*torch.autograd.grad(double(x), x, X), 2 * X)


def test_a_subclass_can_switch_its_torch_function_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise LookupError

    class Quiet(Loud):
        __torch_function__ = torch_internals.no_torch_function

    loud = X.as_subclass(Loud)
    with pytest.raises(LookupError):
        loud.sum()
    with torch_internals.without_subclass_torch_function():
        assert loud.sum() == X.as_subclass(Quiet).sum() == X.sum()


def test_no_other_module_uses_torch_c():
    sources = [path for package in ("fused_softmax", "attention") for path in (ROOT / package).rglob("*.py")]
    users = [path.name for path in sources if re.search(r"torch\._C|import .*\b_C\b", path.read_text())]
    assert users == ["torch_internals.py"]


def test_only_a_real_tensor_has_values():
    seen = []
    torch.func.vmap(lambda x: seen.append(torch_internals.has_values(x)) or x)(X)
    fake = torch._subclasses.FakeTensorMode().from_tensor(X)
    assert [*seen, *map(torch_internals.has_values, (fake, X.to("meta"), X))] == [False] * 3 + [True]


def test_an_ops_kernels_and_defaults_show():
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    assert torch_internals.has_kernel(op, "CPU") and not torch_internals.has_kernel(op, "HIP")
    defaults = torch_internals.argument_defaults(op)
    assert list(defaults.items())[2:5] == [("value", None), ("dropout_p", 0.0), ("is_causal", False)]
