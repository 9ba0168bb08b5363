"""Whatever is done to lazy logits gives what it gives for real ones, or an error."""

import copy
import ctypes
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import fused_softmax
from attention.api.model_loss import rules
from attention.api.model_loss.formula import Epilogue, Formula, Linear
from attention.api.model_loss.lazy import LazyLogits, ModelCall, lazy_logits
from fused_softmax.reference import relative_error

CLASSES = 37
PER_CLASS = torch.linspace(0.5, 1.5, CLASSES)
KEPT = torch.arange(24).view(4, 6) % 3 > 0


def real_and_lazy(is_running=True):
    """Returns the same logits twice, and the tensors that they are made of."""
    shapes = [(4, 6, 8), (CLASSES, 8), (CLASSES,)]
    linear = Linear(*(torch.randn(shape).mul(0.5).requires_grad_() for shape in shapes))
    formula = Formula(linear, Epilogue(torch.float32, torch.device("cpu")))
    return F.linear(*linear), lazy_logits(formula, ModelCall("Model", is_running)), linear


def loss_of(logits, **options):
    logits = logits.reshape(-1, logits.shape[-1])
    target = torch.arange(len(logits)) % logits.shape[-1]
    return F.cross_entropy(logits, target.masked_fill(target == 1, -100), **options)


def assert_same_function(function, is_running=True):
    *both, linear = real_and_lazy(is_running)
    expected, actual = map(function, both)
    assert (actual.shape, actual.dtype, actual.requires_grad) == (
        expected.shape,
        expected.dtype,
        expected.requires_grad,
    )
    assert relative_error(actual, expected) < 1e-5
    if expected.requires_grad:
        grad = torch.randn_like(expected)
        for pair in zip(*(torch.autograd.grad(x, linear, grad) for x in (actual, expected)), strict=True):
            assert relative_error(*pair) < 1e-5


LINEAR_STEPS = {
    "scale": lambda x: -0.7 * x,
    "divide": lambda x: torch.div(x, 3),
    "scalar tensor": lambda x: x / torch.tensor(1.5),
    "class scale": lambda x: PER_CLASS[: x.shape[-1]] * x,
    "class bias": lambda x: PER_CLASS[: x.shape[-1]] - x,
    "number": lambda x: x + 2,
    "sum": lambda x: x + x * 0.5,
    "difference": lambda x: x - (x + 1) * 0.25,
    "in place": lambda x: (x * 1).mul_(2).div_(3).add_(1).sub_(PER_CLASS[: x.shape[-1]]),
}
ANY_STEPS = {
    "scale": lambda x: x * 1.3,
    "classes": lambda x: x[..., 2:],
    "flat": lambda x: x.contiguous().view(-1, x.size(-1)),
    "unsqueeze": lambda x: x.unsqueeze(0),
    "new axis": lambda x: x[None],
    "cast": lambda x: x.to("cpu", torch.float32).float(),
}
INDICES = [
    0,
    (slice(None), slice(None, -1)),
    (..., slice(None, -1), slice(None)),
    (1, slice(None), slice(3, 30, 2)),
    (1, 2),
    (1, slice(None), slice(5), ...),
    (slice(None), torch.tensor([4, 0])),
    (torch.tensor([1, 2]), torch.tensor([4, 0]), slice(9)),
    KEPT,
    (KEPT, slice(9)),
]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_of_rules_gives_the_real_loss(seed):
    choose = random.Random(seed)
    index = choose.choice(INDICES)
    steps = [lambda x: x[index], *choose.choices([*LINEAR_STEPS.values(), *ANY_STEPS.values()], k=3)]
    if choose.random() < 0.5:
        steps += [torch.tanh, lambda x: x * -2.0, *choose.choices([*ANY_STEPS.values()], k=2)]

    def function(logits):
        for step in steps:
            logits = step(logits)
        return loss_of(logits, **options)

    options = choose.choice([{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.2}])
    assert_same_function(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: loss_of(x, weight=PER_CLASS),
        lambda x: sum(loss_of(part) for part in x.split(4, 1)),
        lambda x: x.logsumexp(-1),
        lambda x: torch.logsumexp(x.tanh(), dim=2, keepdim=True),
        lambda x: x[:, :-1].argmax(dim=-1),
        lambda x: torch.ones(3, dtype=torch.long).to(x),
    ],
)
def test_a_reduction_needs_no_logits(function, monkeypatch):
    monkeypatch.setattr(rules, "_BLOCK_LOGITS", 5 * CLASSES)
    assert_same_function(function)


WITHOUT_RULE = {
    "aten.transpose": lambda x: x.transpose(1, 2),
    "aten._log_softmax": lambda x: x.log_softmax(-1),
    "aten.tanh": lambda x: x.tanh().tanh(),
    "aten.add": lambda x: torch.add(x, x, alpha=2),
    "aten.sub": lambda x: x.tanh() - PER_CLASS,
    "aten.mul": lambda x: x * torch.arange(6.0)[:, None],
    "aten.div": lambda x: torch.ones(()) / (x + 50),
    "aten.select": lambda x: x[..., 3],
    "aten.index": lambda x: x[..., torch.tensor([3, 1])],
    "aten.view": lambda x: x.view(4, -1),
    "aten.split": lambda x: x.split(5, -1)[1],
    "aten.logsumexp": lambda x: x.logsumexp(0),
    "aten.cat": lambda x: torch.cat([x, x]),
    "aten.clone": lambda x: x.clone().mul_(2),
    "fused_softmax": lambda x: fused_softmax.cross_entropy(x[0], torch.arange(6)),
}


@pytest.mark.parametrize("name", WITHOUT_RULE)
def test_any_other_operation_is_refused_by_name_until_the_model_has_returned(name):
    with pytest.raises(NotImplementedError, match=f"loss of Model .* passes them to {name}"):
        WITHOUT_RULE[name](real_and_lazy()[1])
    assert_same_function(WITHOUT_RULE[name], is_running=False)


class PassesOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_an_autograd_function_keeps_its_gradient():
    assert isinstance(PassesOn.apply(real_and_lazy(False)[1]), LazyLogits)
    assert_same_function(lambda x: loss_of(PassesOn.apply(x)), is_running=False)


def test_what_is_made_without_gradients_has_none():
    def function(x):
        with torch.no_grad():
            x = x[0] * 2
        return loss_of(x)

    assert_same_function(function)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(x.cpu().numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.data,
        copy.deepcopy,
    ],
)
def test_the_values_can_be_taken_away(read):
    real, lazy, _ = real_and_lazy(is_running=False)
    with torch.no_grad():
        taken = read(lazy * 1)
    assert type(taken) is torch.Tensor and torch.equal(taken, real)


def test_a_kernel_can_read_and_write_their_memory():
    real, lazy, _ = real_and_lazy(is_running=False)
    memory = (ctypes.c_float * lazy.numel()).from_address(lazy.data_ptr())
    assert memory[:] == real.flatten().tolist()
    memory[0] = 100
    assert lazy[0].argmax(-1)[0] == 0 and lazy.max() == 100


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__((..., 0), 0.0),
        lambda x: x.masked_fill_(KEPT[..., None], 0),
        lambda x: torch.neg(torch.ones(x.shape), out=x),
    ],
)
@pytest.mark.parametrize("is_running", [True, False])
@torch.no_grad()
def test_a_write_is_refused(write, is_running):
    with pytest.raises(RuntimeError, match="in place"):
        write(real_and_lazy(is_running)[1])


def test_a_write_by_a_rule_outdates_the_other_names():
    lazy = real_and_lazy()[1]
    part = lazy[0]
    part *= 2
    with pytest.raises(NotImplementedError, match="reads them by an earlier name"):
        loss_of(lazy)


def test_a_weight_that_has_been_freed_is_not_read():
    _, lazy, linear = real_and_lazy()
    linear.weight.untyped_storage().resize_(0)
    with pytest.raises(NotImplementedError, match="weight of its head is freed"):
        loss_of(lazy)
