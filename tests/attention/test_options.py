"""Every pair of options, forward and backward, in few kernels."""

import itertools

import pytest
import torch

from attention import flash_attn_func, reference
from benchmarks.peers import attention_ref
from tests.attention.problems import check_with_gradients, dense, inputs, one_by_one, scalars
from tests.support import INF, NAN, Backend, assert_accurate, assert_values, exhaustive_except, on

FLAGS = ["packed", "causal", "window", "grouped", "softcap", "alibi", "sink", "dropout", "deterministic"]
FLAGS += ["odd_dims"]
COMBINATIONS = [
    "packed causal grouped softcap sink dropout deterministic odd_dims",
    "packed window grouped alibi deterministic",
    "causal window softcap odd_dims",
    "boolean packed grouped softcap alibi dropout odd_dims",
    "boolean causal window sink deterministic",
    "additive causal window grouped softcap alibi sink dropout deterministic",
    "additive packed causal window alibi dropout deterministic odd_dims",
    "additive sink",
]
USUAL_COMBINATIONS = [
    dict(backend="cpu", combination=[COMBINATIONS[number] for number in (3, 5, 7)]),
    dict(backend="sm_80", combination=COMBINATIONS[5]),
    dict(backend="sm_90a", combination=COMBINATIONS[3]),
]


def test_the_combinations_cover_every_pair():
    rows = [
        {"mask": " ".join({"boolean", "additive"} & set(words))} | {flag: flag in words for flag in FLAGS}
        for words in map(str.split, COMBINATIONS)
    ]
    for a, b in itertools.combinations(rows[0], 2):
        assert len({(row[a], row[b]) for row in rows}) == (6 if a == "mask" else 4), (a, b)


def survivors_of(backend, shape, dropout_p):
    """Who survives does not depend on the other options. The CPU's choice is also the emulated GPUs'."""
    batch, heads, queries, keys = shape
    with Backend("cuda" if backend.name == "cuda" else "cpu").active() as drawer, torch.random.fork_rng():
        q, k, v = inputs(drawer, queries, keys, 64, heads, heads, batch)
        torch.manual_seed(0)
        return flash_attn_func(q * 0, k, v, dropout_p, return_attn_probs=True)[2] > 0


def problem_with(backend, words, dtype=None):
    batch, queries, keys, heads = 3, 140, 200, 4
    dim, value_dim = (36, 24) if "odd_dims" in words else (32, 32)
    q, k, v = inputs(backend, queries, keys, dim, heads, 2 if "grouped" in words else heads, batch, dtype)
    bias = backend.randn(batch, 1, queries, keys, dtype=dtype)
    bias[torch.rand(bias.shape) < 0.2], bias[:, :, 5] = -INF, -INF
    choices = {
        "packed": {"lengths": [(queries, 70), (0, 9), (33, keys)]},
        "causal": {"causal": True},
        "window": {"window_size": (90, 20)},
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": torch.rand(batch, heads, device=backend.device) / 8},
        "sink": {"learnable_sink": backend.randn(heads, dtype=dtype)},
        "deterministic": {"deterministic": True},
        "boolean": {"attn_mask": bias > -INF},
        "additive": {"attn_mask": bias},
        "dropout": {"dropout_p": 0.3, "survivors": survivors_of(backend, (batch, heads, queries, keys), 0.3)},
    }
    options = {name: value for word in words for name, value in choices.get(word, {}).items()}
    return (q, k, v[..., :value_dim]), options


def flash_attns_formula(q, k, v, window_size=(None, None), alibi_slopes=None, attn_mask=None, **options):
    if q.numel() == 0:
        return reference.attention(q, k, v)
    queries, keys = (torch.arange(-x.shape[1], 0, device=q.device) for x in (q, k))
    bias = (
        0 if alibi_slopes is None else -alibi_slopes.double()[:, None, None] * (queries[:, None] - keys).abs()
    )
    if attn_mask is not None:
        bias = bias + (attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -INF))
    options |= {"dropout_mask": options.pop("survivors", None), "attn_bias": bias, "window_size": window_size}
    out, _, lse = attention_ref()(
        q.double(), k.double(), v.double(), **options, upcast=False, return_lse=True
    )
    return out.nan_to_num(0), lse  # it has NaN for a row that only the bias empties


@pytest.mark.parametrize("combination", COMBINATIONS)
@exhaustive_except(*USUAL_COMBINATIONS)
def test_against_float64_and_flash_attn(backend, combination):
    (q, k, v), options = problem_with(backend, combination.split())
    out = check_with_gradients(q, k, v, **options)["out"]
    options.pop("deterministic", None)
    lengths = options.pop("lengths", [(q.shape[1], k.shape[1])] * len(q))
    exact = one_by_one(flash_attns_formula, lengths)(q, k, v, **options)[0]
    assert_accurate(
        out, exact, one_by_one(reference.attention, lengths)(q, k, v, **options, dtype=q.dtype)[0]
    )


@on("cpu", "avx2", "portable")
@exhaustive_except(backend="cpu")
def test_all_options_at_once_in_half_precision(backend):
    tensors, options = problem_with(backend, ["additive", *FLAGS], torch.float16)
    check_with_gradients(*tensors, **options)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 1, 1, 150), (1, 4, 70, 1), (1, 4, 70, 150), (2, 4, 70, 150)], ids=str
)
@pytest.mark.parametrize("deterministic", [False, True])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_broadcast_mask_gets_the_sum_of_its_gradients(backend, shape, deterministic):
    q, k, v = inputs(backend, 70, 150, 32, heads=4, batch=2)
    learned = {"attn_mask": backend.randn(*shape), "learnable_sink": backend.randn(4)}
    check_with_gradients(q, k, v, **learned, deterministic=deterministic)


@pytest.mark.parametrize(("hidden", "shown"), [(False, True), (-INF, 0.0)])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_nan_score_under_the_mask_has_no_effect(backend, hidden, shown):
    q, k, v = (scalars(backend, values, 32) for values in ([0], [1, NAN], [5, 7]))
    mask = backend.tensor([shown, hidden], torch.bool if shown else None)
    assert_values(dense(q, k, v, attn_mask=mask, learnable_sink=backend.tensor([-INF]))[0], 5)


@on("cpu")
def test_a_mask_of_the_most_negative_number_is_a_bias(backend):
    q, k, v = inputs(backend, 5, 9)
    mask = torch.full((5, 9), torch.finfo(torch.float32).min)
    v.requires_grad_()
    flash_attn_func(q, k, v, attn_mask=mask).sum().backward()
    assert_values(v.grad, 5 / 9)
