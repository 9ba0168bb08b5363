"""Each kind of operation, result and edge that a fused function can have."""

import pytest
import torch
import torch.nn.functional as F

from fused_softmax import fuse_rows
from fused_softmax.runtime.targets import native_cpu
from fused_softmax.tools.precompile import kernels_of
from tests.fused_softmax.fuse.formulas import assert_fuses, evaluate, with_tangents
from tests.support import INF, NAN, assert_as_promised, exhaustive, exhaustive_except, surrounded_by_nan


def assert_equal(function, *arguments):
    """With NaN and the infinities in the same places, in the gradients too."""
    pairs = zip(evaluate(fuse_rows(function), arguments), evaluate(function, arguments), strict=True)
    for index, (ours, theirs) in enumerate(pairs):
        torch.testing.assert_close(
            ours, theirs, equal_nan=True, msg=lambda text, i=index: f"tensor {i}: {text}"
        )


def positions_and_counts(x, ids):
    best = x.max(-1)
    is_top = x >= x.amax(-1, keepdim=True)
    counts = (x > 0).sum(-1), (ids * 3).sum(-1, dtype=torch.int32), ids.amax(-1), is_top.all(-1)
    return best.values, best.indices, x.argmin(-1), *counts, is_top, torch.where(is_top, ids, -ids)


def normalisers(x):
    return (
        F.normalize(x, dim=-1),
        (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True),
        x.softmax(-1)[..., 2],
    )


def from_torch_nn(x):
    weight = torch.linspace(1, 2, x.shape[-1], dtype=x.dtype, device=x.device)
    target = torch.tensor([3, -100, 0, 299], device=x.device)
    soft = x.cos().sigmoid()
    return (
        F.layer_norm(x, x.shape[-1:], weight, weight - 1),
        F.cross_entropy(x, target, weight, reduction="none"),
        F.binary_cross_entropy_with_logits(x, soft, reduction="none", pos_weight=weight).sum(-1),
        F.mse_loss(x, soft, reduction="none").mean(-1),
        *torch.var_mean(x, -1),
        *x.detach().aminmax(dim=-1),
    )


def by_hand(x):
    top = x.amax(-1, keepdim=True).detach()
    powers = (x - top).exp()
    return powers / powers.sum(-1, keepdim=True)


def without_gradient(x):
    with torch.no_grad():
        weights = x.softmax(-1)
    total = weights * x
    total += 1
    return total.sum(-1)


@pytest.mark.parametrize("columns", [5, 300, 9000])
@exhaustive_except(dict(backend="cpu", columns=300), dict(backend="sm_80", columns=300))
def test_integer_and_boolean_values(backend, columns):
    x = backend.randn(19, columns, dtype=torch.float32).round()  # with ties, of which the first wins
    ids = torch.randint(-(2**20), 2**20, (columns,), device=backend.device, dtype=torch.int32)
    assert_equal(positions_and_counts, x, ids.expand(19, -1))


@pytest.mark.parametrize("function", [normalisers, from_torch_nn, by_hand, without_gradient])
@exhaustive_except(backend="cpu", function=[normalisers, from_torch_nn])
def test_other_ways_to_write_a_function(backend, function):
    assert_fuses(function, backend.randn(4, 300, dtype=torch.float32), judge=assert_as_promised)


@pytest.mark.parametrize("function", [normalisers, from_torch_nn, by_hand, without_gradient])
@exhaustive_except(function=without_gradient)
def test_their_tangents(poisoned, function):
    """As in PyTorch, `detach` stops a tangent, and `no_grad` does not."""
    x = torch.randn(4, 300, dtype=torch.float64)
    torch.testing.assert_close(*(with_tangents(f, [x]) for f in (fuse_rows(function), function)))


SPECIAL_ROWS = [
    [0.0, -1, 2],
    [-INF, 0, 1],
    [-INF, -INF, -INF],
    [INF, 0, 1],
    [INF, INF, -INF],
    [NAN, 0, 1],
    [NAN, INF, 1],
    [0, -95, -200],  # the second probability is a denormal
    [3e38, -2e38, 1],
]


def every_reduction(x):
    x = x.detach()
    rows = x.softmax(-1), x.log_softmax(-1), x.softmax(-1).log().round(), by_hand(x)
    return *rows, x.logsumexp(-1), x.sum(-1), x.amax(-1), x.amin(-1), x.argmax(-1), x.softmax(-1).amax(-1)


def entropy(x):
    return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


def masked_entropy(x):
    return -(x.softmax(-1) * x.log_softmax(-1).masked_fill(x == -INF, 0)).sum(-1)


@pytest.mark.parametrize("function", [every_reduction, entropy, masked_entropy, lambda x: x.logsumexp(-1)])
@pytest.mark.parametrize("padding", [0, 6000])
@exhaustive_except(backend=["cpu", "sm_80"], function=every_reduction, padding=0)
def test_nan_and_infinities_are_where_the_function_has_them(backend, function, padding):
    x = backend.tensor(SPECIAL_ROWS, torch.float32)
    assert_equal(function, F.pad(x, (padding, 0), value=-INF))


def test_the_cpus_own_maths_functions_have_the_librarys_values():
    def functions(x, y):
        return x.exp(), x.log(), x.log1p(), x**y, x.sigmoid()

    sizes = torch.cat(
        [2 ** torch.linspace(-149, 127.9, 700), torch.linspace(0, 110, 700), torch.tensor([1, INF])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([NAN]), torch.rand(500) + 0.5])
    y = torch.tensor([0, 1, -1, 2, 3, -3, 0.5, -0.3, 41.7, INF, -INF, NAN])[:, None]
    x, y = (each.contiguous() for each in torch.broadcast_tensors(x, y))
    results = zip(fuse_rows(functions)(x, y), functions(x.double(), y.double()), strict=True)
    for units, (ours, exact) in zip(
        [2, 2, 2, 1, 16], results, strict=True
    ):  # sigmoid has a softmax's exponential
        torch.testing.assert_close(ours, exact.float(), rtol=units * 2**-23, atol=3e-45, equal_nan=True)


def picked(x, index):
    return x.log_softmax(-1).gather(-1, index[:, None])[:, 0]


@pytest.mark.parametrize("bad", [-1, 300, 2**40])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_bad_index_raises_on_the_cpu_and_gives_nan_on_a_gpu(backend, bad):
    x, index = backend.randn(3, 300, dtype=torch.float32), backend.tensor([0, bad, 299], torch.int64)
    if backend.is_cpu:
        with pytest.raises(IndexError, match="gather's index must be from 0 to 299"):
            fuse_rows(picked)(x, index)
        return
    result, gradient = evaluate(fuse_rows(picked), (x, index))
    assert result.isnan().tolist() == gradient.isnan().all(-1).tolist() == [False, True, False]


ELEMENTS = {
    "softmax": lambda x: (x / 0.7).softmax(-1),
    "log of softmax": lambda x: x.softmax(-1).log(),
    "log_softmax": lambda x: x.log_softmax(-1),
    "sigmoid": lambda x: x.sigmoid() * 3 + x,
    "functions": lambda x: x.exp() + x.tanh() * (x * x).log1p() + x.abs() ** 0.3 + x.exp2(),
}


@pytest.mark.parametrize("name", ELEMENTS)
@exhaustive_except(backend="cpu", name="softmax")
def test_an_element_equals_itself_gathered(backend, name):
    def is_itself(x, index):
        y, column = ELEMENTS[name](x), index[:, None]
        return ((y == y.gather(-1, column)) & (x == x.gather(-1, column))).any(-1)

    x, index = backend.randn(200, 300, dtype=torch.float32), torch.randint(300, (200,), device=backend.device)
    assert fuse_rows(is_itself)(x, index).all()


def test_a_function_that_gathers_can_be_compiled_ahead_of_time():
    x, index = torch.empty(3, 300), torch.zeros(3, dtype=torch.int64)
    assert len(kernels_of(lambda: fuse_rows(picked)(x, index), native_cpu())) == 1


def weighted(x, by_column, by_row):
    return (x.softmax(-1) * by_column).sum(-1) * by_row


VIEWS = {
    "surrounded": surrounded_by_nan,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "one row for all": lambda x: x[:1, :1, :1, :1].expand_as(x),
    "one column for all": lambda x: x[..., :1].expand_as(x),
    "five axes": lambda x: x.permute(3, 2, 1, 0, 4).contiguous().permute(3, 2, 1, 0, 4),
}


@pytest.mark.parametrize("view", VIEWS)
@exhaustive_except(backend="cpu", view=["surrounded", "five axes"])
def test_any_strides(backend, view):
    x, by_column, by_row = (
        backend.randn(*shape, dtype=torch.float32) for shape in [(2, 3, 2, 5, 200), (200,), (3, 1, 5)]
    )
    assert_fuses(weighted, VIEWS[view](x), by_column, by_row, judge=assert_as_promised)


def test_use_and_not_shape_says_what_is_by_row():
    """The rows are as many as the columns."""
    assert_fuses(
        weighted, torch.randn(200, 200), torch.randn(200), torch.randn(200), judge=assert_as_promised
    )


def test_views_of_the_arguments_are_taken_outside_the_kernel():
    def shifted(logits, tokens, advantage):
        log_p = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)
        return log_p * (advantage - 0.5).unsqueeze(1)

    assert_fuses(
        shifted, torch.randn(3, 4, 300), torch.randint(300, (3, 4)), torch.randn(3), judge=assert_as_promised
    )


@pytest.mark.parametrize(
    "shape", [(0, 5), pytest.param((3, 0), marks=exhaustive), pytest.param((4, 1), marks=exhaustive)]
)
def test_no_rows_no_columns_and_one_column(shape):
    def function(x, by_row):
        return x.softmax(-1) * by_row[:, None], x.sum(-1) + by_row, x.logsumexp(-1), x.detach().mean(-1)

    assert_equal(function, torch.randn(shape), torch.randn(shape[0]))


@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: x.softmax(0), lambda x: x.sum()])
@exhaustive
def test_a_single_row_and_a_single_value(backend, function):
    assert_equal(function, backend.randn(70000, dtype=torch.float64))
    assert_equal(function, backend.randn(1, dtype=torch.float64)[0])
