"""How a fused function is called: its numbers, its closure, its errors, and PyTorch's transforms."""

import gc
import re
import weakref
from typing import NamedTuple

import pytest
import torch

import fused_softmax
from fused_softmax import fuse_rows
from fused_softmax.runtime.launching import binding
from tests.fused_softmax.fuse.formulas import evaluate
from tests.support import exhaustive, exhaustive_except, quick

X = torch.linspace(-30, 30, 1200).view(4, 300).sin()
BIAS = torch.linspace(0, 1, 300)


def tempered(x, bias, temperature=0.5):
    """Every test here shares this one's kernels."""
    return ((x + bias) / temperature).logsumexp(-1) * temperature


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_new_numbers_and_shapes_compile_nothing():
    fused = fuse_rows(tempered)
    evaluate(fused, (X, BIAS))
    loaded = binding.load.cache_info().misses
    for temperature in (1.0, 0.5, 2.0, -3.0):
        arguments = X[1:, :299], BIAS[:299], temperature
        assert_close(evaluate(fused, arguments), evaluate(tempered, arguments))
    assert binding.load.cache_info().misses == loaded


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(BIAS.clone())
        self.temperature = 0.5

    def plain(self, x):
        return tempered(x, self.bias, self.temperature)

    forward = fuse_rows(plain)


@pytest.mark.parametrize("backend_name", [None, "aot_eager"])
def test_what_a_function_reads_may_change_and_gets_its_gradient(backend_name):
    torch.compiler.reset()
    head = Head()
    call = head if backend_name is None else torch.compile(head, fullgraph=True, backend=backend_name)
    for change in ({}, {}, {"temperature": 0.9}, {"bias": torch.nn.Parameter(-BIAS)}, {"temperature": 1.7}):
        for name, value in change.items():
            setattr(head, name, value)
        ours, theirs = ([y, *torch.autograd.grad(y.sum(), head.bias)] for y in (call(X), head.plain(X)))
        assert_close(ours, theirs)


def test_a_branch_on_a_python_value_is_followed():
    @fuse_rows
    def either(x, bias, swaps):
        warm, cold = tempered(x, bias, 2.0), tempered(x, bias, 0.5)
        return cold if swaps else warm

    for swaps in (False, True, False):
        assert_close(either(X, BIAS, swaps=swaps), tempered(X, BIAS, 0.5 if swaps else 2.0))


def test_one_fused_function_may_call_another_and_return_a_named_tuple():
    class Named(NamedTuple):
        value: torch.Tensor

    inner = fuse_rows(tempered)
    outer = fuse_rows(lambda x: Named(inner(x, bias=BIAS)))
    for _ in range(2):
        assert_close(outer(X).value, tempered(X, BIAS))


def test_only_the_inputs_are_saved_and_none_is_kept_alive():
    x, bias, saved = X.clone().requires_grad_(), BIAS.clone(), []
    fused = fuse_rows(lambda x: tempered(x, holder[0]))
    holder = [bias]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda _: None
    ):
        fused(x)
    assert saved == [x.data_ptr(), bias.data_ptr()]
    references = weakref.ref(x), weakref.ref(bias)
    del x, bias, holder[0]
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager", "inductor"])
@exhaustive_except(backend_name="aot_eager")
def test_one_compiled_graph_serves_every_size_and_number(backend_name):
    torch.compiler.reset()
    fused = fuse_rows(tempered)
    compiled = torch.compile(
        lambda *given: 2 * fused(*given), fullgraph=True, dynamic=True, backend=backend_name
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, columns, temperature in [(4, 300, 0.5), (3, 200, 0.7), (2, 250, 1.3)]:
            arguments = X[:rows, :columns].clone(), BIAS[:columns].clone(), temperature
            assert_close(
                evaluate(compiled, arguments), evaluate(lambda *given: 2 * tempered(*given), arguments)
            )


def test_vmap_and_grad():
    def per_sample(function):
        gradient = torch.func.grad(lambda bias, x: function(x, bias).sum())
        return torch.func.vmap(gradient, (None, 1))(BIAS, torch.stack([X, -X], 1))

    assert_close(per_sample(fuse_rows(tempered)), per_sample(tempered))
    biases = torch.stack([BIAS, -BIAS, 2 * BIAS])
    assert_close(*(torch.func.vmap(f, (None, 0))(X, biases) for f in (fuse_rows(tempered), tempered)))


@exhaustive
def test_gradients_have_gradients():
    def function(x, by_row, index):
        spread = x.var(-1) * x.log_softmax(-1).gather(-1, index[:, None])[:, 0]
        return x.softmax(-1) * by_row[:, None].exp(), spread + x.amax(-1) * x.logsumexp(-1)

    x, by_row = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 5), (3,)])
    assert torch.autograd.gradgradcheck(fuse_rows(function), (x, by_row, torch.tensor([4, 0, 2])))


@exhaustive
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_gives_the_functions_own_dtypes(is_compiled):
    def function(x, target):
        return torch.nn.functional.kl_div(x.log_softmax(-1), target, reduction="none"), x.softmax(-1)

    fused = fuse_rows(function)
    fused = torch.compile(fused, fullgraph=True, backend="aot_eager") if is_compiled else fused
    arguments = X.bfloat16(), X.softmax(-1).bfloat16()
    for is_enabled in (False, True, False):
        with torch.autocast("cpu", enabled=is_enabled):
            ours, theirs = fused(*arguments), function(*arguments)
        assert [x.dtype for x in ours] == [x.dtype for x in theirs]
        for result, exact in zip(ours, function(*(x.float() for x in arguments)), strict=True):
            torch.testing.assert_close(result, exact.to(result.dtype))
        assert ours[0].dtype == (torch.float32 if is_enabled else torch.bfloat16)


def test_inference_mode():
    with torch.inference_mode():
        assert_close(fuse_rows(tempered)(X, BIAS), tempered(X, BIAS))


@quick
@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: x.cumsum(-1), "the operation cumsum"),
        (lambda x: x.sort(-1).values, "the operation sort"),
        (lambda x: x @ x.mT, "the operation mm"),
        (lambda x: x.softmax(0), "softmax across rows"),
        (lambda x: x.sum(), "sum across rows"),
        (lambda x: x.sum(-1).sum(-1), "sum across rows"),
        (lambda x: x - x.amax(-1), "sub on the shapes (4, 4) and (4,)"),
        (lambda x: x.exp()[:, :2], "a slice of a computed value"),
        (lambda x: x.exp().view(-1), "a view of (4, 4) as (16,)"),
        (lambda x: x.gather(-1, x.long()), "gather from (4, 4) by an index of (4, 4)"),
        (lambda x: x.add_(1), "add into a tensor"),
        (lambda x: x.long() // x.long(), "an integer division"),
        (lambda x: x if x[:1, :1] > 0 else -x, "a branch"),
        (lambda x: torch.rand_like(x), "the operation rand_like"),
        (lambda x: torch.nn.functional.one_hot(x.argmax(-1), 4), "an operation that makes a tensor"),
        (lambda x: torch.nn.functional.mse_loss(x, x), "mse_loss across rows"),
    ],
)
def test_what_cannot_be_fused_is_named_with_its_line(function, what):
    place = f"({__file__}, line {function.__code__.co_firstlineno}: (lambda x:"
    with pytest.raises(
        NotImplementedError, match=f"uses {re.escape(what)}.* {re.escape(place)}.* cannot be fused"
    ):
        fuse_rows(function)(torch.ones(4, 4))


@quick
@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (lambda x: x, [1.0], TypeError, "needs a tensor"),
        (lambda x: x.shape[0], [X], TypeError, "must return a tensor"),
        (lambda x: x, [X.to(torch.complex64)], TypeError, "argument 0 of <lambda> is torch.complex64"),
        (lambda x, y: x + y, [X, X.to("meta")], ValueError, "argument 1 of <lambda> is on meta"),
        (lambda x: x.long().softmax(-1), [X], TypeError, "softmax of torch.int64"),
        (lambda x: x.amax(-1), [X[:, :0]], IndexError, "rows that have no columns"),
        (lambda x, y: x.sum(-1) + y.sum(-1), [X, X[:, :9]], NotImplementedError, "rows of several"),
        (lambda x, y: (x.sum(-1), y.softmax(-1)), [X, BIAS], NotImplementedError, "a result of shape"),
        (lambda x: fused_softmax.softmax(x), [X], NotImplementedError, "write it with PyTorch's own"),
    ],
)
def test_a_bad_call_is_an_error(function, arguments, error, message):
    with pytest.raises(error, match=message):
        fuse_rows(function)(*arguments)


def test_one_kernel_gives_the_results_and_their_tangents(launches):
    actual, expected = (
        torch.func.jvp(f, (X, BIAS), (X.cos(), BIAS)) for f in (fuse_rows(tempered), tempered)
    )
    assert_close(actual, expected)
    assert len(launches) == 1
