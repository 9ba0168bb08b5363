"""The losses' forward mode and second derivatives. tests/transforms/test_func.py has each way to ask."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.functional import hvp
from torch.func import grad, hessian, jacfwd, jvp
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.memory import peak_bytes
from fused_softmax import cross_entropy, kl_divergence, linear_cross_entropy, reference, token_log_probs
from fused_softmax.rows.objective_op import objective_gradients
from tests.fused_softmax.rows.problems import on_both, shrink_blocks
from tests.support import INF, NAN, assert_as_promised, exhaustive, exhaustive_except, opcheck

ROWS, CLASSES, FEATURES = 70, 300, 24
OPTIONS = dict(scale=1.5, softcap=4.0, z_loss=0.01, label_smoothing=0.1)
LAYER = [(ROWS, FEATURES), (CLASSES, FEATURES), (CLASSES,)]


@pytest.fixture
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


def targets(x):
    """Every fourth is ignored."""
    target = torch.arange(len(x), device=x.device) * 37 % CLASSES
    return target.masked_fill(target % 4 == 1, -100)


def with_options(function, x, reduction="mean"):
    weight = (torch.arange(CLASSES, device=x.device) % 7 + 1).to(x.dtype) / 4
    return function(x, targets(x), weight, reduction=reduction, **OPTIONS)


def linear_with_options(x, weight, bias):
    def loss(x, target, by_class, **options):
        return linear_cross_entropy(x, weight, target, linear_bias=bias, weight=by_class, **options)

    return with_options(loss, x)


def scored(x, weight=None, bias=None):
    options = dict(ignore_index=-100, scale=0.7, return_entropy=True)
    return torch.stack(token_log_probs(x, targets(x), linear_weight=weight, linear_bias=bias, **options))


def scored_formula(x, *layer):
    logits = F.linear(x, *layer) if layer else x
    return torch.stack(reference.token_log_probs(logits, targets(x).clamp(min=0), scale=0.7)) * (
        targets(x) >= 0
    )


def distilled(x, weight, bias, teacher, teacher_weight, teacher_bias):
    layers = dict(linear_weight=weight, linear_bias=bias)
    layers |= dict(teacher_linear_weight=teacher_weight, teacher_linear_bias=teacher_bias)
    return kl_divergence(x, teacher, **layers, scale=0.5, reduction="mean")


def distilled_formula(*tensors):
    return reference.kl_divergence(F.linear(*tensors[:3]), F.linear(*tensors[3:]), 0.5).mean()


def soft(function, x, target):
    return function(x, target.abs(), reduction="none", label_smoothing=0.1)


# Ours, the formula, and the shapes of their arguments.
LOSSES = {
    "cross_entropy": (
        partial(with_options, cross_entropy, reduction="none"),
        partial(with_options, reference.cross_entropy, reduction="none"),
        [(ROWS, CLASSES)],
    ),
    "probabilities": (partial(soft, cross_entropy), partial(soft, F.cross_entropy), [(ROWS, CLASSES)] * 2),
    "linear_cross_entropy": (
        linear_with_options,
        lambda *layer: with_options(reference.cross_entropy, F.linear(*layer)),
        LAYER,
    ),
    "token_log_probs": (scored, scored_formula, [(ROWS, CLASSES)]),
    "token_log_probs of hidden states": (scored, scored_formula, LAYER),
    "kl_divergence": (kl_divergence, reference.kl_divergence, [(ROWS, CLASSES)] * 2),
    "kl_divergence of hidden states": (distilled, distilled_formula, LAYER * 2),
    "kl_divergence from given logits": (
        lambda x, weight, teacher: kl_divergence(x, teacher[:, 1:], linear_weight=weight),
        lambda x, weight, teacher: reference.kl_divergence(x @ weight.T, teacher[:, 1:]),
        [(2, 35, FEATURES), (CLASSES, FEATURES), (2, 36, CLASSES)],
    ),
}


def random_tensors(name, dtype=torch.float32, device="cpu"):
    shapes = LOSSES[name][2]
    scales = [FEATURES**-0.5 if shape == (CLASSES, FEATURES) else 1 for shape in shapes]
    return [
        (torch.randn(shape) * scale).to(device, dtype) for shape, scale in zip(shapes, scales, strict=True)
    ]


def derivatives(function, tensors, directions, dtype=None):
    """The tangent, and then the Hessian-vector product for each tensor."""
    tensors, directions = (tuple(x.to(dtype or x.dtype) for x in each) for each in (tensors, directions))
    loss, tangent = jvp(function, tensors, directions)
    assert tangent.dtype == loss.dtype
    # They are multiples of 1/8, which every dtype holds. Some are 0.
    upstream = ((torch.arange(loss.numel()) * 7 % 11 - 3) / 8).view(loss.shape).to(loss)
    leaves = [x.detach().requires_grad_() for x in tensors]
    grads = torch.autograd.grad(function(*leaves), leaves, upstream, create_graph=True)
    return tangent, *torch.autograd.grad(grads, leaves, directions)


def check(name, dtype, device="cpu"):
    ours, formula, _ = LOSSES[name]
    given = random_tensors(name, dtype, device), random_tensors(name, dtype, device)
    sides = (
        derivatives(ours, *given),
        derivatives(formula, *given, torch.float64),
        derivatives(formula, *given),
    )
    for index, (actual, exact, plain) in enumerate(zip(*sides, strict=True)):
        assert_as_promised(actual, exact, plain, 3, f"derivative {index}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LOSSES)
@exhaustive_except(name="linear_cross_entropy", dtype=torch.float32)
def test_the_promised_accuracy(poisoned, small_blocks, name, dtype):
    check(name, dtype)


@on_both
@pytest.mark.parametrize("name", ["cross_entropy", "token_log_probs of hidden states", "kl_divergence"])
@exhaustive_except(backend="sm_80", name="cross_entropy")
def test_on_every_back_end(backend, name):
    check(name, torch.bfloat16, backend.device)


@exhaustive
def test_under_autocast(small_blocks):
    ours, formula, _ = LOSSES["token_log_probs of hidden states"]
    given = [random_tensors("token_log_probs of hidden states") for _ in range(2)]
    exact = derivatives(formula, *given, torch.float64)
    with torch.autocast("cpu"):
        actual, plain = (derivatives(f, *given) for f in (ours, formula))
    for each, truth, rounded in zip(actual, exact, plain, strict=True):
        assert each.dtype == torch.float32
        assert_as_promised(each, truth, rounded, 3)


@pytest.mark.parametrize(
    "name", ["linear_cross_entropy", "token_log_probs", "kl_divergence from given logits"]
)
@exhaustive
def test_third_derivatives_in_any_mode(small_blocks, name):
    tensors, *directions = (tuple(random_tensors(name, torch.float64)) for _ in range(3))
    every = tuple(range(len(tensors)))

    def forward(f, direction):
        return lambda *x: jvp(f, x, direction)[1]

    def reverse(f, direction):
        return lambda *x: sum((a * b).sum() for a, b in zip(grad(f, every)(*x), direction, strict=True))

    def third(f, inner, outer):
        return grad(outer(inner(lambda *x: f(*x).sin().sum(), directions[0]), directions[1]), every)(*tensors)

    ours, formula, _ = LOSSES[name]
    expected = third(formula, reverse, reverse)
    for modes in [(reverse, reverse), (reverse, forward), (forward, reverse), (forward, forward)]:
        torch.testing.assert_close(third(ours, *modes), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "cross_entropy"])
@exhaustive_except(name="linear_cross_entropy")
def test_hessians_and_functional_hvp(name):
    """`hvp` differentiates at an incoming gradient of 0, where no row may count as dropped."""
    *others, last = (x[:3] if len(x) == ROWS else x for x in random_tensors(name))
    direction = torch.randn_like(last)

    def results(f):
        def of_last(x):
            return f(*others, x).square().sum()

        def of_scales(scales):
            return of_last(last * scales[0] + direction * scales[1])

        return hvp(of_last, last, direction)[1], hessian(of_scales)(torch.ones(2))

    torch.testing.assert_close(*map(results, LOSSES[name][:2]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "kl_divergence of hidden states"])
@pytest.mark.parametrize("position", range(3))
@exhaustive
def test_a_tangent_for_one_tensor_of_a_layer(small_blocks, name, position):
    tensors = random_tensors(name)
    direction = torch.randn_like(tensors[position])

    def results(f):
        leaves = [x.detach().requires_grad_() for x in tensors]
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(leaves[position], direction)
            loss = f(*leaves[:position], dual, *leaves[position + 1 :])
            return [forward_ad.unpack_dual(x).tangent for x in (loss, *torch.autograd.grad(loss, leaves))]

    torch.testing.assert_close(*map(results, LOSSES[name][:2]), rtol=1e-4, atol=1e-6)


def test_a_tangent_that_joins_after_a_loss_with_early_gradients():
    x, weight, bias = random_tensors("linear_cross_entropy")
    loss = linear_with_options(x.requires_grad_(), weight, bias)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(loss, x, forward_ad.make_dual(torch.tensor(1.0), torch.tensor(3.0)))
        gradient, tangent = forward_ad.unpack_dual(dual)
        torch.testing.assert_close(tangent, 3 * gradient)


@pytest.mark.parametrize("name", ["token_log_probs", "kl_divergence"])
@exhaustive_except(name="token_log_probs")
def test_classes_at_minus_infinity_are_as_if_absent(name):
    ours, formula, _ = LOSSES[name]
    tensors, directions = random_tensors(name), random_tensors(name)
    padded = [F.pad(x, (0, 9), value=-INF) for x in tensors], [F.pad(x, (0, 9), value=1) for x in directions]
    tangent, *products = derivatives(formula, tensors, directions)
    expected = tangent, *(F.pad(x, (0, 9)) for x in products)
    torch.testing.assert_close(derivatives(ours, *padded), expected)


@exhaustive
def test_a_row_that_the_teacher_masks_whole_has_no_derivatives():
    tensors, directions = random_tensors("kl_divergence"), random_tensors("kl_divergence")
    tensors[1][0] = -INF
    for each in derivatives(kl_divergence, tensors, directions):
        assert each[0].eq(0).all() and each[1].ne(0).all()


@pytest.mark.parametrize("name", ["linear_cross_entropy", "kl_divergence from given logits"])
@exhaustive_except(name="linear_cross_entropy")
def test_a_nan_in_an_ignored_or_dropped_row_has_no_effect(small_blocks, name):
    loss = LOSSES[name][0]

    def without_row_one(*tensors):
        return loss(*tensors) if name == "linear_cross_entropy" else loss(*tensors).flatten()[2:]

    tensors, directions = random_tensors(name), random_tensors(name)
    expected = derivatives(without_row_one, tensors, directions)
    for each in (tensors, directions):
        each[0].view(ROWS, FEATURES)[1] = NAN
    torch.testing.assert_close(derivatives(without_row_one, tensors, directions), expected, rtol=0, atol=0)


@exhaustive
@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
def test_a_single_row_and_none(rows):
    target = torch.zeros(rows, dtype=torch.int64)
    given = [[torch.randn(*rows, FEATURES), torch.randn(CLASSES, FEATURES) / 5] for _ in range(2)]
    torch.testing.assert_close(
        derivatives(lambda x, w: linear_cross_entropy(x, w, target, reduction="sum"), *given),
        derivatives(lambda x, w: -(x @ w.T).log_softmax(-1)[..., 0].sum(), *given),
    )


@pytest.mark.parametrize("name", ["linear_cross_entropy", "kl_divergence of hidden states"])
@exhaustive_except(name="linear_cross_entropy")
def test_all_the_logits_are_never_held(small_blocks, name):
    loss, _, shapes = LOSSES[name]
    rows = 2000
    narrow = {ROWS: rows, CLASSES: CLASSES, FEATURES: 2}
    tensors = [torch.randn([narrow[size] for size in shape]) for shape in shapes]
    derivatives(loss, tensors, tensors)  # which also imports what PyTorch needs for them
    peak = peak_bytes(partial(derivatives, loss, tensors, tensors), torch.device("cpu"))
    assert peak < rows * CLASSES * 4 / 4


def test_the_classes_weights_refuse_a_tangent():
    x, weight = torch.randn(ROWS, CLASSES), torch.rand(CLASSES)
    with pytest.raises(NotImplementedError, match=r"no derivative for weight: pass weight\.detach"):
        jacfwd(lambda weight: cross_entropy(x, targets(x), weight))(weight)


@exhaustive
def test_a_traced_gradient_keeps_z_loss_for_its_derivative():
    ours, formula, _ = LOSSES["cross_entropy"]
    (x,), (direction,) = (random_tensors("cross_entropy") for _ in range(2))
    traced = make_fx(grad(lambda x: ours(x).sum()))(x)
    expected = jvp(grad(lambda x: formula(x).sum()), (x,), (direction,))
    torch.testing.assert_close(jvp(traced, (x,), (direction,)), expected)

    backward = torch.ops.fused_softmax.cross_entropy_backward.default
    (node,) = traced.graph.find_nodes(op="call_function", target=backward)
    node.args = node.args[:-1]  # as it was exported before the op took z_loss
    traced.recompile()
    with pytest.raises(NotImplementedError, match="export it again"):
        jvp(traced, (x,), (direction,))


@exhaustive
def test_forward_mode_compiles_and_its_op_passes_opcheck():
    tensors, directions = (tuple(random_tensors("linear_cross_entropy")) for _ in range(2))

    def tangent(*tensors):
        return jvp(linear_with_options, tensors, directions)[1]

    compiled = torch.compile(tangent, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), tangent(*tensors))
    graph = make_fx(tangent)(*tensors).graph
    (node,) = graph.find_nodes(op="call_function", target=objective_gradients.overload)
    inputs, objective, wanted = node.args
    likes = [each.meta["val"] for each in inputs]
    inputs = [torch.rand(x.shape).to(x.dtype).requires_grad_(x.is_floating_point()) for x in likes]
    opcheck(objective_gradients, inputs=inputs, objective=objective, wanted=wanted)
