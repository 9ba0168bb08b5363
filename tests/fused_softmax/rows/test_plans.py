import random

import pytest
import torch
import torch.nn.functional as F

from fused_softmax import emulate, plan
from fused_softmax.runtime import targets
from fused_softmax.runtime.launching import background
from fused_softmax.runtime.targets.limits import Limits
from tests.fused_softmax.rows.problems import DTYPES, REDUCTIONS, SCANS, assert_matches, ours, sample
from tests.support import ONE_GPU, assert_values, exhaustive, exhaustive_except, on, quick

STRATEGIES = ["thread", "warp", "block", "split"]

# (op, shape, dim, strategy, vectors, bounds): each strategy in each direction, in each bounds mode.
GPU_CASES = [
    ("softmax", (130, 8), 1, "thread", "along", "none"),
    ("var", (130, 5), 1, "thread", "along", "masked"),
    ("cumsum", (130, 101), 1, "thread", "along", "branched"),
    ("argmin", (2, 16, 520), 1, "thread", "across", "none"),
    ("log_softmax", (2, 37, 131), 1, "thread", "across", "branched"),
    ("softmax", (37, 96), 1, "warp", "along", "none"),
    ("cumprod", (37, 127), 1, "warp", "along", "masked"),
    ("logsumexp", (5, 5004), 1, "warp", "along", "branched"),
    ("softmax", (3, 30, 44), 1, "warp", "across", "masked"),
    ("cumsum", (3, 300, 7), 1, "warp", "across", "branched"),
    ("std", (3, 1536), 1, "block", "along", "none"),
    ("softmax", (3, 5120), 1, "block", "along", "none"),
    ("cumsum", (3, 2560), 1, "block", "along", "none"),
    ("argmax", (3, 100), 1, "block", "along", "masked"),
    ("log_softmax", (3, 50257), 1, "block", "along", "masked"),
    ("softmax", (2, 530_004), 1, "block", "along", "branched"),  # wider than any GPU's cluster holds
    ("softmax", (64, 200), 0, "block", "across", "none"),
    ("max", (2, 50, 132), 1, "block", "across", "masked"),
    ("cumsum", (2, 300, 132), 1, "block", "across", "branched"),
    ("var", (2, 3000, 5), 1, "block", "across", "branched"),
    ("softmax", (2, 12288), 1, "split", "along", "none"),
    ("cumprod", (2, 9001), 1, "split", "along", "branched"),
    ("sum", (1, 3_000_001), 1, "split", "along", "masked"),
    ("softmax", (700, 40), 0, "split", "across", "branched"),
    ("cumsum", (1024, 132), 0, "split", "across", "none"),
]


@on(*ONE_GPU)
@pytest.mark.parametrize(("op", "shape", "dim", "strategy", "vectors", "bounds"), GPU_CASES, ids=str)
@exhaustive_except(op=["softmax", "cumsum"])
def test_each_gpu_strategy_direction_and_bounds_mode(backend, op, shape, dim, strategy, vectors, bounds):
    chosen = plan(op, shape, device=backend.device, dim=dim, strategy=strategy)
    assert (chosen.strategy, chosen.vectors, chosen.bounds) == (strategy, vectors, bounds)
    x = sample(op, shape, device=backend.device)
    assert_matches(chosen.run(x), op, x, dim)


@on(*ONE_GPU)
@pytest.mark.parametrize(("op", "dim"), [("cumsum", 1), ("argmax", 1), ("softmax", 0)])
@exhaustive
def test_two_rows_to_a_lane(backend, op, dim):
    x = sample(op, (37, 1200), device=backend.device)
    assert_matches(plan(op, x.shape, device=x.device, dim=dim, layout="split_rows").run(x), op, x, dim)


@on(*ONE_GPU)
@pytest.mark.parametrize(
    ("op", "width", "dtype", "layout"),
    [
        ("softmax", 8, torch.bfloat16, "split_rows"),
        ("softmax", 16, torch.bfloat16, "contiguous"),
        ("softmax", 32, torch.bfloat16, "coalesced"),
        ("log_softmax", 3, torch.float32, "split_rows"),
        ("log_softmax", 8, torch.float32, "contiguous"),
        ("logsumexp", 4, torch.float32, "split_rows"),
        ("logsumexp", 11, torch.float16, "contiguous"),
        ("argmax", 2, torch.float64, "split_rows"),
        ("cumsum", 4, torch.float32, "split_rows"),
        ("cumsum", 40, torch.float32, "contiguous"),
    ],
    ids=str,
)
@exhaustive_except(dict(op="softmax"), dict(op="log_softmax", width=3))
def test_the_layout_follows_the_bytes_in_a_row(backend, op, width, dtype, layout):
    for rows in (1, 129, 400):  # a lane's second row is 128 further on, and may be missing
        x = sample(op, (rows, width), dtype, backend.device)
        assert plan(op, x.shape, dtype, x.device).layout == layout
        assert_matches(ours(op, x), op, x)


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "mean", "prod", "var", "argmin", *SCANS])
@pytest.mark.parametrize(
    ("shape", "dim", "vectors"), [((2, 20001), 1, "along"), ((2, 1500, 300), 1, "across")]
)
@exhaustive_except(op=["softmax", "cumsum"])
def test_each_cpu_strategy_and_direction(poisoned, op, shape, dim, vectors):
    x = sample(op, shape)
    for strategy in ("thread", "split"):
        chosen = plan(op, shape, dim=dim, strategy=strategy)
        assert (chosen.strategy, chosen.vectors, chosen.layout) == (strategy, vectors, None)
        assert_matches(chosen.run(x), op, x, dim)


@pytest.mark.parametrize(
    ("shape", "dim", "strategy"),
    [
        ((9999, 5), 1, "thread"),
        ((9999, 128), 1, "warp"),
        ((9999, 50257), 1, "block"),
        ((4, 10**6), 1, "split"),
        ((10**5, 64), 0, "split"),
    ],
)
@quick
def test_the_strategy_follows_the_shape(shape, dim, strategy):
    with emulate("sm_90a"):
        chosen = plan("softmax", shape, dim=dim)
    assert chosen.strategy == strategy
    assert (chosen.workspace_bytes > 0) == (strategy == "split")


@pytest.mark.parametrize("width", [96, 768, 5120, 12288, 40960, 49152])
@quick
def test_a_tile_that_divides_the_row_is_preferred(width):
    with emulate("sm_80"):
        chosen = plan("softmax", (9999, width))
    assert width % chosen.tile[1] == 0 and chosen.bounds == "none"


@quick
def test_tiles_shrink_to_the_budgets(monkeypatch):
    monkeypatch.setitem(targets.LIMITS, 86, Limits(48, 1, 84))
    with emulate("sm_80"):
        assert plan("softmax", (999, 32768), torch.float64).tile[1] < plan("softmax", (999, 32768)).tile[1]
        roomy = plan("var", (999, 999, 128), dim=1, strategy="block")
    with emulate("sm_86"):
        assert plan("var", (999, 999, 128), dim=1, strategy="block").tile < roomy.tile


@quick
def test_any_request_has_a_plan_or_a_reason():
    rng, kernels = random.Random(0), set()
    with emulate("sm_86"):
        for _ in range(2000):
            op, strategy = (
                rng.choice(["softmax", "cross_entropy", *REDUCTIONS, *SCANS]),
                rng.choice([None, *STRATEGIES]),
            )
            shape = [rng.choice([1, 3, 8, 96, 128, 1000, 4097, 2**17]) for _ in range(rng.randint(2, 3))]
            layout = rng.choice([None, None, "contiguous", "split_rows"])
            try:
                chosen = plan(op, shape, rng.choice(DTYPES), dim=1, layout=layout, strategy=strategy)
            except ValueError as error:
                assert strategy == "split" and shape[1] <= 4097 and "longer than a tile" in str(error)
                continue
            assert strategy in (None, chosen.strategy) and layout in (None, chosen.layout)
            assert chosen.bounds != "none" or shape[1] % chosen.tile[1] == 0
        for width in range(1, 3000):
            kernels.add(plan("softmax", (rng.randint(1, 99), width))._spec)
    assert len(kernels) <= 40  # a few classes, each exact, aligned or neither


@quick
def test_accumulators():
    def accumulators(op):
        return [
            plan(op, (4, 4), dtype).accumulator for dtype in (torch.float16, torch.float32, torch.float64)
        ]

    assert accumulators("softmax") == [torch.float32, torch.float32, torch.float64]
    assert accumulators("cross_entropy") == [torch.float32, torch.float32, torch.float64]
    assert accumulators("sum") == [torch.float32, torch.float64, torch.float64]


@quick
def test_planning_compiles_nothing(monkeypatch):
    monkeypatch.setattr(background, "start", None)
    assert plan("var", (2**40, 3), dim=0).workspace_bytes > 0


@pytest.mark.parametrize("op", ["softmax", "var", "cumsum"])
@pytest.mark.parametrize(("shape", "dim"), [((300, 1000), 1), ((2, 300_000), 1), ((3000, 200), 0)])
@exhaustive_except(op="softmax")
def test_the_number_of_threads_changes_no_bit(op, shape, dim):
    x, threads = torch.randn(shape), torch.get_num_threads()
    chosen, expected = plan(op, shape, dim=dim), ours(op, x, dim)
    try:
        for count in (threads, 1, 5):
            torch.set_num_threads(count)
            assert torch.equal(chosen.run(x), expected)
    finally:
        torch.set_num_threads(threads)


def test_the_order_of_gpu_threads_changes_no_bit():
    x, results = torch.randn(2, 12288), []
    for schedule in ("forward", "reverse", "random"):
        with emulate("sm_80", schedule=schedule):
            results.append(plan("softmax", x.shape, strategy="split").run(x))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("op", ["softmax", "sum", "argmax"])
@pytest.mark.parametrize("margin", [16, 3])
def test_a_plan_writes_the_given_output_and_nothing_else(op, margin):
    x = torch.randn(4, 100)
    expected = ours(op, x)
    memory = torch.full((expected.numel() + 2 * margin,), -7, dtype=expected.dtype)
    out = memory[margin:-margin].view(expected.shape)
    assert plan(op, x.shape).run(x, out) is out
    assert torch.equal(memory, F.pad(expected.flatten(), (margin, margin), value=-7))


def test_a_plan_for_cross_entropy_takes_a_target():
    logits, target = torch.randn(3, 9000), torch.tensor([0, -100, 8999])
    loss = plan("cross_entropy", logits.shape, strategy="split").run(logits, target=target)
    assert_values(loss, F.cross_entropy(logits.double(), target))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 4),), "make a new plan"),
        ((X.double(),), "make a new plan"),
        ((X.clone().requires_grad_(),), "x requires a gradient"),
        ((X, torch.ones(3, 2)), r"out is \(3, 2\)"),
        ((X, X.half()), "make it .* torch.float32"),
        ((X, torch.ones(3, 2).T), "out must be a plain contiguous"),
        ((X, X), "out shares memory"),
    ],
)
@quick
def test_a_plan_checks_arguments_against_itself(arguments, message):
    chosen = plan("softmax", X.shape)
    for method in (chosen.check, chosen.run):
        with pytest.raises(ValueError, match=message):
            method(*arguments)
    assert (X == 1).all()


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("sum", {"strategy": "warp"}, "needs a GPU"),
        ("sum", {"strategy": "split"}, "needs rows longer than a tile"),
        ("sum", {"strategy": "grid"}, "strategy must be one of"),
        ("sum", {"layout": "diagonal"}, "layout must be one of"),
        ("sum", {"layout": "contiguous"}, "layout applies to GPU kernels"),
        ("cross_entropy", {"dim": 0}, "classes are dimension 1"),
    ],
)
@quick
def test_an_impossible_choice_is_refused_with_the_reason(op, options, message):
    with pytest.raises(ValueError, match=message):
        plan(op, (4, 100), **options)


@quick
def test_a_scan_cannot_take_alternate_columns():
    with emulate("sm_80"), pytest.raises(ValueError, match="which a scan cannot use"):
        plan("cumsum", (4, 100), layout="coalesced")
