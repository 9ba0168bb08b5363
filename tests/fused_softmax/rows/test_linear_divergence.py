"""`kl_divergence` from hidden states."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import peak_bytes
from fused_softmax import kl_divergence, reference
from fused_softmax.rows import ops
from tests.fused_softmax.rows.problems import (
    check_with_gradients,
    multiply_adds,
    on_both,
    results_of,
    shrink_blocks,
)
from tests.support import NAN, exhaustive, exhaustive_except, opcheck, quick

REDUCTIONS = {"none": lambda rows: rows, "mean": torch.mean, "sum": torch.sum}
MODEL = ["logits", "linear_weight", "linear_bias"]
TEACHER = ["teacher_logits", "teacher_linear_weight", "teacher_linear_bias"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    shrink_blocks(monkeypatch)


def problem(rows=(3, 25), classes=1001, dtype=torch.float32, device="cpu", features=(24, 40)):
    """Returns the arguments by name. A side whose features are None is logits."""
    shapes = {}
    for names, width in zip((MODEL, TEACHER), features, strict=True):
        if width is None:
            shapes[names[0]] = (*rows, classes)
        else:
            shapes |= zip(names, [(*rows, width), (classes, width), (classes,)], strict=True)
    return {name: (0.5 * torch.randn(shape)).to(device, dtype) for name, shape in shapes.items()}


def formula(scale=1.0, reduction="none", **tensors):
    logits = []
    for names in (MODEL, TEACHER):
        x, weight, bias = map(tensors.get, names)
        logits.append(x if weight is None else F.linear(x, weight, bias))
    return REDUCTIONS[reduction](reference.kl_divergence(*logits, scale))


def of_learned(function, tensors, learned, **options):
    """Returns `function` as one of the `learned` tensors alone."""

    def call(*leaves):
        frozen = {name: x.to(leaves[0].dtype) for name, x in tensors.items()}
        return function(**frozen | dict(zip(learned, leaves, strict=True)), **options)

    return call


def check(tensors, learned, wrap=lambda f: f, **options):
    sides = (wrap(of_learned(f, tensors, learned, **options)) for f in (kl_divergence, formula))
    return check_with_gradients(*sides, [tensors[name] for name in learned])[0]


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@exhaustive_except(dict(backend="cpu", dtype=[torch.float32, torch.bfloat16]))
def test_every_dtype_and_reduction(backend, dtype):
    tensors = problem(dtype=dtype, device=backend.device)
    for reduction in REDUCTIONS:
        assert check(tensors, list(tensors), reduction=reduction).dtype == torch.promote_types(
            dtype, torch.float32
        )


def test_random_shapes_strides_sides_and_frozen_tensors(poisoned):
    rng = random.Random(0)
    for _ in range(40):
        rows = tuple(rng.randint(1, 9) for _ in range(rng.randint(0, 3)))
        widths = rng.randint(4, 30), rng.randint(4, 30)
        features = rng.choice([widths, (widths[0], None), (None, widths[1])])
        tensors = problem(rows, rng.randint(130, 900), features=features)
        tensors.pop(rng.choice(["linear_bias", "teacher_linear_bias"]), None)
        tensors = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in tensors.items()}
        learned = rng.sample(list(tensors), rng.randint(1, 3))
        check(tensors, learned, reduction=rng.choice(list(REDUCTIONS)))


@exhaustive
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_autocast_with_a_temperature_and_many_blocks(reduction):
    tensors = problem((300,), features=(24, None))
    loss = check(tensors, list(tensors), torch.autocast("cpu"), scale=0.5, reduction=reduction)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_logits_alone_are_reduced_alike(reduction):
    check(problem(features=(None, None)), ["logits"], reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_no_rows_give_pytorchs_results(poisoned, reduction):
    tensors = problem((2, 0), features=(24, None))
    sides = (of_learned(f, tensors, list(tensors), reduction=reduction) for f in (kl_divergence, formula))
    torch.testing.assert_close(*(results_of(f, tensors.values()) for f in sides), equal_nan=True)


@on_both
@pytest.mark.parametrize("learned", [MODEL + TEACHER, ["logits"]], ids=["all", "input"])
@exhaustive_except(backend="cpu")
def test_a_row_that_the_caller_drops_has_no_effect(backend, learned):
    tensors = problem((40,), dtype=torch.bfloat16, device=backend.device)
    keep = torch.arange(40, device=backend.device) % 3 > 0

    def results():
        rows = of_learned(kl_divergence, tensors, learned)
        return results_of(lambda *leaves: rows(*leaves)[keep], [tensors[name] for name in learned])

    expected = results()
    tensors["logits"][::6] = NAN
    tensors["teacher_logits"][3::6] = NAN
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reduction", "learned", "models", "teachers"),
    [("mean", MODEL, 3, 1), ("none", MODEL, 4, 2), ("none", ["logits"], 2, 1)],
)
def test_the_products_of_each_side(reduction, learned, models, teachers):
    tensors = {name: x for name, x in problem().items() if not name.endswith("bias")}
    for name, x in tensors.items():
        x.requires_grad_(name in learned)

    def step(function):
        function(**tensors, reduction=reduction).sum().backward()

    per_row = models * tensors["linear_weight"].numel() + teachers * tensors["teacher_linear_weight"].numel()
    assert multiply_adds(partial(step, kl_divergence)) == 75 * per_row
    counts = []
    for function in (kl_divergence, formula):
        with FlopCounterMode(display=False) as counter:
            step(function)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("teacher_features", [40, None])
def test_it_never_holds_all_logits_nor_copies_those_it_is_given(teacher_features):
    tensors = problem((2, 257), 4000, features=(24, teacher_features))
    for name in ("logits", "teacher_logits"):
        tensors[name] = tensors[name][:, :-1]
    for name in MODEL:
        tensors[name].requires_grad_()
    peak = peak_bytes(lambda: kl_divergence(**tensors).sum().backward(), torch.device("cpu"))
    assert peak < 512 * 4000 * 4 / 5


@pytest.mark.parametrize(
    ("changed", "change", "named"),
    [
        ("linear_weight", torch.t, "linear_weight"),
        ("linear_weight", lambda w: None, "linear_bias"),
        ("teacher_linear_weight", torch.Tensor.double, "teacher_linear_weight"),
        ("teacher_linear_bias", lambda b: b[1:], "teacher_linear_bias"),
        ("teacher_logits", lambda x: x[1:], "teacher_logits"),
        ("logits", torch.Tensor.long, "logits"),
        ("reduction", lambda _: "batchmean", "reduction"),
    ],
)
@quick
def test_a_bad_argument_is_named(changed, change, named):
    arguments = problem()
    with pytest.raises((TypeError, ValueError), match=f"^{named} "):
        kl_divergence(**arguments | {changed: change(arguments.get(changed))})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(reduction):
    x, w, b, teacher = (x.requires_grad_() for x in problem(features=(24, None)).values())
    model = dict(x=x, linear_weight=w, linear_bias=b, compute=x.dtype)
    given = dict(
        teacher_x=teacher, teacher_linear_weight=None, teacher_linear_bias=None, teacher_compute=x.dtype
    )
    opcheck(ops.linear_divergence, **model, **given, dtype=x.dtype, reduction=reduction, scale=1.0)
