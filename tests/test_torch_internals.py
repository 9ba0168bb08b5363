"""What fused_softmax/torch_internals.py assumes of PyTorch's private API, which any release may change."""

import ast
import re
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fused_softmax import reduce, torch_internals
from fused_softmax.rows.api import functional
from fused_softmax.runtime.pytorch.dispatch import is_kernel_readable, plans
from fused_softmax.torch_internals import direct_apply, is_observed
from tests.private_names import PRIVATE_NAMES
from tests.support import ROOT, quick

pytestmark = quick

X = torch.randn(3, 4)
PRIVATE_MEMBERS = {"_schema", "_destroy", *dir(torch.Tensor)}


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
        assert not is_observed() and is_kernel_readable(X.clone())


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
def test_only_a_readable_tensor_takes_a_readable_ones_plan(convert):
    assert (
        is_kernel_readable(X)
        and is_kernel_readable(torch.nn.Parameter(X))
        and not is_kernel_readable(convert(X))
    )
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
    x, double = (
        X.clone().requires_grad_(),
        direct_apply("Double", forward=lambda ctx, x: 2 * x, backward=lambda ctx, x: 2 * x),
    )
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


def private_uses(path):
    """Private names that a module imports from PyTorch, or that it reads and PyTorch's objects have."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [
                f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names
            ]
            yield from (name for name in dotted if re.match(r"torch\b.*\._[^_]", name))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            owner = ast.unparse(node.value)
            is_an_op = owner in ("aten", "torch.ops.aten")  # their names are stored in exported programs
            is_pytorchs = (
                re.match(r"(torch|dist|Tensor|F|forward_ad)\b", owner) or node.attr in PRIVATE_MEMBERS
            )
            if is_pytorchs and not is_an_op and owner != "self":
                yield ast.unparse(node)


def test_no_other_module_uses_a_private_name():
    sources = [path for package in ("fused_softmax", "attention") for path in (ROOT / package).rglob("*.py")]
    users = {path.name: list(private_uses(path)) for path in sources}
    assert users.pop("torch_internals.py")  # so the search can find one
    assert {name: uses for name, uses in users.items() if uses} == {}


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_this_pytorch_has_the_name(name):
    """Without it the library would still work, but more slowly, and nothing else would say so."""
    assert torch_internals._find(name) is not None


def test_a_wrapper_subclass_sees_which_ops_mutate():
    seen = []

    class Wrapper(torch.Tensor):
        __torch_function__ = torch_internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(torch_internals.mutates_arguments(func))
            return func(*torch_internals.tree_map_only(cls, lambda _: X.clone(), args))

    wrapper = torch_internals.make_wrapper_subclass(Wrapper, X.shape, dtype=X.dtype, device=X.device)
    assert torch.equal(torch.cat([wrapper, X]), torch.cat([X, X]))
    wrapper.neg_()
    assert seen == [False, True]


def test_the_last_backward_shows():
    seen, x = [], X.clone().requires_grad_()
    x.register_hook(lambda _: seen.append(torch_internals.is_last_backward()))
    total = x.sum()
    total.backward(retain_graph=True)
    total.backward()
    assert seen == [False, True]


def test_a_library_is_unregistered_at_once():
    library = torch.library.Library("aten", "IMPL")
    library.impl("sinc", lambda x: x, "HIP")
    assert torch.ops.aten.sinc.default.has_kernel_for_dispatch_key(torch.DispatchKey.HIP)
    torch_internals.unregister(library)
    assert not torch.ops.aten.sinc.default.has_kernel_for_dispatch_key(torch.DispatchKey.HIP)


def test_dynamo_compiles_no_frame_that_is_hidden_from_it():
    def graphs_under(function):
        graphs = []
        outer = torch.compiler.disable(lambda x: function(x), recursive=False)
        torch.compile(lambda x: outer(x), backend=lambda graph, _: graphs.append(graph) or graph)(X)
        return len(graphs)

    assert graphs_under(lambda x: x.sin()) == 1
    torch.compiler.reset()
    assert graphs_under(torch_internals.hidden_from_dynamo(lambda x: x.cos())) == 0


def test_only_a_real_tensor_has_values():
    seen = []
    torch.func.vmap(lambda x: seen.append(torch_internals.has_values(x)) or x)(X)
    fake = torch._subclasses.FakeTensorMode().from_tensor(X)
    torch.func.grad(lambda x: seen.append(torch_internals.has_values(x)) or x.sum())(X)
    torch.func.functionalize(lambda x: seen.append(torch_internals.has_values(x)) or x)(X)
    others = (fake, X.to("meta"), X.to_sparse(), torch._efficientzerotensor(X.shape))
    assert [*seen, *map(torch_internals.has_values, others)] == [False] * 7
    freed = X.clone()
    freed.untyped_storage().resize_(0)
    assert torch_internals.has_values(X) and torch_internals.has_values(freed)


def test_an_ops_kernels_and_defaults_show():
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    assert torch_internals.has_kernel(op, "CPU") and not torch_internals.has_kernel(op, "HIP")
    defaults = torch_internals.argument_defaults(op)
    assert list(defaults.items())[2:5] == [("value", None), ("dropout_p", 0.0), ("is_causal", False)]
