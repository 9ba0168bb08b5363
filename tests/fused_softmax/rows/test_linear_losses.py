"""`linear_cross_entropy`, and `token_log_probs` of hidden states."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import beyond_gradients
from fused_softmax import linear_cross_entropy, reference, token_log_probs
from fused_softmax.rows import ops
from tests.fused_softmax.rows.problems import (
    check_with_gradients,
    multiply_adds,
    on_both,
    results_of,
    shrink_blocks,
)
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    assert_accurate,
    exhaustive,
    exhaustive_except,
    on,
    opcheck,
    quick,
)

EVERY_OPTION = dict(scale=1.5, softcap=4.0, z_loss=0.01, label_smoothing=0.1)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


def problem(rows=(3, 25), classes=1001, dtype=torch.float32, device="cpu", features=24):
    target = torch.randint(classes, rows, device=device)
    target.view(-1)[1::4] = -100
    shapes = (*rows, features), (classes, features), (classes,)
    return [(0.7 * torch.randn(shape)).to(device, dtype) for shape in shapes], target


def sides(target, weight=None, **options):
    def ours(x, w, b=None):
        return linear_cross_entropy(x, w, target, linear_bias=b, weight=weight, **options)

    def formula(x, w, b=None):
        logits, weights = (
            F.linear(x, w, b).reshape(-1, len(w)),
            None if weight is None else weight.to(x.dtype),
        )
        loss = reference.cross_entropy(logits, target.flatten(), weights, **options)
        return loss.view(target.shape) if loss.dim() else loss

    return ours, formula


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@exhaustive_except(dict(options={}, dtype=torch.bfloat16), dict(backend="cpu", dtype=torch.float32))
def test_every_dtype_and_reduction(backend, dtype, options):
    classes = 150 if dtype == torch.float16 else 1001  # with more, PyTorch's own smoothing overflows
    tensors, target = problem(classes=classes, dtype=dtype, device=backend.device)
    weight = torch.rand_like(tensors[2]) + 0.1 if options else None
    for reduction in ("mean", "sum", "none"):
        (loss,) = check_with_gradients(*sides(target, weight, reduction=reduction, **options), tensors)
        assert loss.dtype == dtype


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@exhaustive_except(backend="cpu", dtype=torch.float32)
def test_log_probs_and_entropy(backend, dtype):
    tensors, target = problem(dtype=dtype, device=backend.device)
    target = target.abs()

    def ours(x, w):
        return token_log_probs(x, target, linear_weight=w, return_entropy=True)

    def formula(x, w):
        return reference.token_log_probs(x @ w.T, target)

    assert {x.dtype for x in check_with_gradients(ours, formula, tensors[:2])} == {torch.float32}
    without = lambda x, w: token_log_probs(x, target, linear_weight=w)  # noqa: E731
    check_with_gradients(without, lambda x, w: formula(x, w)[0], tensors[:2])


@quick
def test_bfloat16_logits_that_fit_one_block_give_all_gradients_at_once(poisoned, launches):
    tensors, target = problem((16,), 1000, torch.bfloat16)
    check_with_gradients(*sides(target), tensors)
    assert [spec.title for spec, _ in launches].count("cross_entropy_backward") == 1


def test_random_shapes_strides_and_frozen_tensors(poisoned):
    rng = random.Random(0)
    for _ in range(40):
        rows = tuple(rng.randint(1, 12) for _ in range(rng.randint(0, 2)))
        tensors, target = problem(rows, rng.randint(130, 900), features=rng.randint(1, 30))
        tensors = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in tensors]
        learned = rng.sample(range(3), rng.randint(1, 3))

        def of_learned(function, *leaves, tensors=tensors, learned=learned):
            given = dict(zip(learned, leaves, strict=True))
            return function(*(given.get(i, x.to(leaves[0].dtype)) for i, x in enumerate(tensors)))

        both = sides(target, reduction=rng.choice(["mean", "sum", "none"]))
        check_with_gradients(*(partial(of_learned, f) for f in both), [tensors[i] for i in learned])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 5])
def test_with_nothing_to_count_it_is_pytorchs(poisoned, dtype, reduction, rows):
    tensors, target = problem((rows,), dtype=dtype)
    actual, expected = (results_of(f, tensors) for f in sides(target.fill_(-100), reduction=reduction))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_retained_graph_and_a_checkpoint_give_the_same_gradients():
    tensors, target = problem()
    ours, leaves = sides(target)[0], [x.requires_grad_() for x in tensors]
    loss = 3 * ours(*leaves)
    first, *others = (torch.autograd.grad(loss, leaves, retain_graph=keeps) for keeps in (True, True, False))
    others.append(torch.autograd.grad(3 * checkpoint(ours, *leaves, use_reentrant=False), leaves))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@on_both
@pytest.mark.parametrize(("reduction", "autocast"), [("sum", False), ("none", False), ("sum", True)])
@exhaustive_except(dict(backend="cpu"))
def test_the_weights_gradient_keeps_what_many_blocks_round_off(backend, reduction, autocast):
    """In bfloat16 alone, the sum of these equal blocks would stall, and so would that of their runs."""
    rows = 40_000 if backend.name == "cpu" else 1600
    (x, w, _), target = problem((1,), 200, torch.bfloat16, backend.device)
    ours, formula = sides(target.expand(rows), reduction=reduction)
    ours = torch.autocast(x.device.type, torch.bfloat16, enabled=autocast)(ours)
    gradients = [
        results_of(lambda w, f=f: f(x.to(w.dtype).expand(rows, -1), w).sum(), [w], dtype)[1][0]
        for f, dtype in (
            (ours, torch.float32 if autocast else None),
            (formula, torch.float64),
            (formula, None),
        )
    ]
    assert_accurate(*gradients, 3)


@on_both
@pytest.mark.parametrize("features", [24, 130])
@exhaustive_except(dict(backend="cpu"), dict(features=24))
def test_any_number_of_bfloat16_blocks_is_as_accurate_as_promised(backend, features):
    rng = random.Random(0)
    for _ in range(12 if backend.name == "cpu" else 1):
        rows = rng.randint(17, 16 * features) if backend.name == "cpu" else 7 * features
        tensors, target = problem((rows,), dtype=torch.bfloat16, device=backend.device, features=features)
        tensors[1] *= features**-0.5
        target[::3] = 7  # a frequent token, whose gradient grows in every block
        check_with_gradients(*sides(target), tensors)


@exhaustive
def test_float16_keeps_the_small_terms_under_a_loss_scale():
    """Unscaled, a probability of 1e-8 is 0 in float16."""
    x, w = torch.ones(1, 1).half(), F.pad(torch.tensor([[18.0]]), (0, 0, 0, 199)).half().requires_grad_()
    (linear_cross_entropy(x, w, torch.tensor([0]), dtype=torch.float32) * 2**15).backward()
    torch.testing.assert_close(w.grad[1:], torch.full_like(w[1:], 2**15 * torch.e**-18), rtol=2e-3, atol=0)


def test_autocast_multiplies_in_its_dtype_and_keeps_the_parameters_own():
    (x, w, b), target = problem()
    ours, formula = (torch.autocast("cpu")(f) for f in sides(target))
    (loss,) = check_with_gradients(ours, formula, [x, w, b])
    assert loss.dtype == torch.float32
    assert loss == sides(target, dtype=torch.float32)[0](x.bfloat16(), w.bfloat16(), b.bfloat16())


@pytest.mark.parametrize(
    ("dtype", "autocast", "reduction", "frozen", "products"),
    [
        (torch.float32, False, "mean", False, 3),
        (torch.float32, False, "none", False, 4),
        (torch.bfloat16, False, "mean", False, 3),
        (torch.float32, True, "sum", False, 3),
        (torch.bfloat16, False, "none", False, 4),
        (torch.bfloat16, False, "none", True, 2),
        pytest.param(torch.float16, False, "mean", False, 4, marks=exhaustive),
    ],
)
def test_frozen_weights_and_ignored_rows_cost_no_products(dtype, autocast, reduction, frozen, products):
    (x, w, _), target = problem(dtype=dtype)
    loss = torch.autocast("cpu", enabled=autocast)(sides(target, reduction=reduction)[0])
    work = multiply_adds(lambda: loss(x.requires_grad_(), w.requires_grad_(not frozen)).sum().backward())
    assert work == products * (target >= 0).sum() * w.numel()


def test_a_bfloat16_block_is_at_most_a_quarter_of_many_logits():
    rows, classes, features = 1024, 8000, 256  # so few rows that nothing is carried
    extra = beyond_gradients(rows, classes, features, torch.bfloat16, torch.device("cpu"))
    assert extra < 0.3 * rows * classes * torch.bfloat16.itemsize  # the products have scratch memory too


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_grows_with_the_rows_statistics_alone(dtype):
    few, many = (beyond_gradients(rows, 4000, 128, dtype, torch.device("cpu")) for rows in (1024, 4096))
    assert few < 1024 * 4000 * dtype.itemsize / 4 and many - few < 3072 * 64


@on_both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
@exhaustive_except(dict(dtype=torch.bfloat16), dict(backend="cpu", dtype=torch.float32))
def test_an_ignored_rows_hidden_state_has_no_effect(backend, dtype):
    rng = random.Random(0)
    for reduction in ("mean", "sum", "none") * 2:
        tensors, target = problem((rng.choice([9, 40]),), dtype=dtype, device=backend.device)
        target[rng.sample(range(len(target)), 3)] = -100
        ours = sides(target, reduction=reduction)[0]
        expected = results_of(ours, tensors)
        tensors[0][target < 0] = rng.choice([NAN, INF])
        torch.testing.assert_close(results_of(ours, tensors), expected, rtol=0, atol=0)


def test_a_bad_target_raises_on_the_cpu():
    (x, w, _), target = problem()
    with pytest.raises(IndexError, match="target has 1001: use classes from 0 to 1000"):
        linear_cross_entropy(x, w, target.fill_(1001))


@on(*ONE_GPU)
def test_a_bad_target_shows_as_nan_on_a_gpu(backend):
    tensors, _ = problem((4,), dtype=torch.bfloat16, device=backend.device)
    (loss,), _ = results_of(
        sides(backend.tensor([3, -1, 1001, 2**62], torch.int64), reduction="none")[0], tensors
    )
    assert loss.isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("linear_weight", torch.t),
        ("linear_weight", torch.Tensor.double),
        ("linear_weight", lambda w: w[:, None]),
        ("linear_bias", lambda b: b[1:]),
        ("target", torch.t),
        ("input", torch.Tensor.long),
        ("weight", lambda w: w[1:]),
    ],
)
@quick
def test_a_bad_argument_is_named(name, change):
    (x, w, b), target = problem()
    arguments = dict(input=x, linear_weight=w, target=target, linear_bias=b, weight=b)
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        linear_cross_entropy(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize("reduction", ["mean", "none", "entropy"])
def test_opcheck(reduction):
    (x, w, b), target = problem()
    tensors = dict(x=x.requires_grad_(), linear_weight=w.requires_grad_(), linear_bias=b, target=target)
    options = dict(
        weight=None, classes=None, ignore_index=-100, smoothing=0.0, scale=1.0, softcap=0.0, z_loss=0.0
    )
    options["predicts"] = reduction != "mean"
    opcheck(
        ops.linear_loss, **tensors, **options, compute=x.dtype, dtype=x.dtype, reduction=reduction, group=""
    )
