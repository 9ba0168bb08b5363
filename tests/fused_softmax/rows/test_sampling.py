"""`sample`: its distribution, exactly which tokens it can draw, and its place in PyTorch."""

import math
import random
from functools import partial

import pytest
import torch

from benchmarks import sass
from fused_softmax import sample
from fused_softmax.reference import filtered_logits
from fused_softmax.rows import ops
from fused_softmax.rows.operations.sampling import SAMPLE
from fused_softmax.runtime.targets import Gpu, native_cpu
from fused_softmax.tools.precompile import kernels_of
from tests.support import (
    BACKENDS,
    INF,
    NAN,
    ONE_GPU,
    exhaustive,
    exhaustive_except,
    on,
    opcheck,
    spread_out,
    surrounded_by_nan,
)

FILTERS = {
    "none": {},
    "temperature": dict(temperature=0.6),
    "top-k": dict(top_k=7),
    "top-p": dict(top_p=0.8),
    "min-p": dict(min_p=0.2),
    "all": dict(temperature=1.5, top_k=12, top_p=0.9, min_p=0.25),
}
ALMOST_ONE = 1 - 2**-53
on_both = on("cpu", *ONE_GPU)
each_filter = pytest.mark.parametrize("options", FILTERS.values(), ids=FILTERS)


def draw(logits, uniform, **options):
    """The op's tokens for chosen uniform numbers, in place of the generator's."""
    uniform = torch.as_tensor(uniform, dtype=torch.float64).to(logits.device).expand(logits.shape[:-1])
    given = dict(uniform=uniform, **options)
    return ops.sample(**ops.sample.arguments(SAMPLE, logits, logits.dim() - 1, torch.int64, given)).cpu()


def probabilities(logits, **options):
    return filtered_logits(logits.cpu().double(), **options).softmax(-1)


def can_draw(row, tokens, **options):
    """Whether each token can be drawn: once it is first in the row, the uniform number 0 must give it."""
    rows = torch.stack([row.roll(-token) for token in tokens])
    return draw(rows, 0.0, **options) == 0


def chi_square_p_value(tokens, expected):
    """Tokens that are expected fewer than five times share a bin."""
    counts = torch.bincount(tokens.cpu(), minlength=len(expected)).double()
    assert counts[expected == 0].sum() == 0
    expected = expected * len(tokens)
    is_rare = expected < 5
    counts, expected = (torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (counts, expected))
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    return torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2).item()


@on_both
@each_filter
def test_draws_have_the_formulas_distribution(backend, options):
    row = 1.5 * torch.randn(40)
    count = 600 if backend.is_emulated else 50_000
    tokens = sample(row.to(backend.device).expand(count, -1), **options)
    assert chi_square_p_value(tokens, probabilities(row, **options)) > 1e-3
    assert chi_square_p_value(tokens, probabilities(row, temperature=3.0)) < 1e-6  # the test has power


@on(*BACKENDS, "avx2", "portable")
@each_filter
@pytest.mark.parametrize("spread", [1, 4])
@exhaustive_except(backend=["cpu", "sm_80"])
def test_a_long_rows_token_inverts_its_distribution_function(backend, options, spread):
    shape = (3, 20_011) if backend.is_emulated else (16, 128_256)
    logits = spread * torch.randn(shape)
    uniform = torch.rand(shape[0], dtype=torch.float64)
    tokens = draw(logits.to(backend.device), uniform, **options)[:, None]
    exact = probabilities(logits, **options)
    own = exact.gather(-1, tokens)[:, 0]
    through_own = exact.cumsum(-1).gather(-1, tokens)[:, 0]
    assert (own > 0).all()
    assert (through_own - own - 1e-6 <= uniform).all() and (uniform <= through_own + 1e-6).all()


def test_a_large_vocabularys_tokens_get_equal_shares_of_the_uniform_number():
    """Each token has 2^-20 of it, and these lie a millionth of that to each side of a token's edge."""
    edges = torch.randint(1, 2**20, (4,))
    for side, expected in ((-1e-6, edges - 1), (1e-6, edges)):
        assert torch.equal(draw(torch.zeros(2**20).expand(4, -1), (edges.double() + side) / 2**20), expected)


def random_row(kind, length):
    """Returns float64 logits, and a temperature that suits them."""
    row = torch.randn(length, dtype=torch.float64)
    if kind == "ties":
        return (2 * row).round(), 2.0
    if kind == "masked":
        row[1::3] = -INF
        row[2::5] = -6e4
        return row, 1.0
    if kind == "offset":
        return row + 1000, 1.0
    scale = {"normal": 1.0, "huge": 5e36, "tiny": 1e-30}[kind]
    return row * scale, scale


def random_options(rng, length):
    options = dict(top_k=rng.randint(1, length + 2), top_p=rng.random(), min_p=rng.random() ** 3)
    return {name: value for name, value in options.items() if rng.random() < 0.6}


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["normal", "ties", "masked", "offset", "huge", "tiny"])
@exhaustive_except(dtype=torch.float32)
def test_the_tokens_that_can_be_drawn_are_the_formulas(backend, dtype, kind):
    rng = random.Random(kind)
    if dtype == torch.float16 and kind == "huge":
        kind = "offset"
    for _ in range(5 if backend.is_emulated else 40):
        length = rng.choice([1, 2, 3, 17, 64, 150] if backend.is_emulated else [1, 2, 3, 17, 64, 150, 1100])
        row, temperature = random_row(kind, length)
        row = row.to(backend.device, dtype)
        options = random_options(rng, length) | dict(temperature=temperature)
        kept = probabilities(row, **options) > 0
        assert torch.equal(can_draw(row, range(length), **options), kept), options
        ends = draw(row.expand(2, -1), [0.0, ALMOST_ONE], **options)
        assert ends.tolist() == kept.nonzero()[[0, -1], 0].tolist(), options


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options", [dict(top_k=1), dict(top_k=50), dict(top_k=9000), dict(top_p=0.7)], ids=str
)
@exhaustive_except(dtype=torch.float32)
def test_a_long_rows_threshold_is_exact(backend, dtype, options):
    row = backend.randn(20_011, dtype=dtype)
    kept = probabilities(row, **options) > 0
    last_kept = row.cpu().masked_fill(~kept, INF).argmin().item()
    first_dropped = row.cpu().masked_fill(kept, -INF).argmax().item()
    assert can_draw(row, [last_kept, first_dropped], **options).tolist() == [True, False]


@on_both
def test_top_k_tells_neighbouring_floats_apart_at_any_magnitude(backend):
    """The row's range overflows. Its least logit has probability 0, and only bounds the search."""
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([-1e20, -1.0, -1e-30, 1e-30, 1.0, 1e20, largest / 2])
    row = torch.cat([values, values.nextafter(torch.tensor(-INF)), torch.tensor([-largest])])
    row = row.sort(descending=True).values.to(backend.device)
    for k in range(1, len(row)):
        drawable = can_draw(row, range(len(row)), top_k=k, temperature=1e37)
        assert drawable.tolist() == [token < k for token in range(len(row))]


@on_both
def test_no_uniform_number_gives_a_token_of_probability_0(backend):
    """The second row's other tokens are finite, and their exponentials underflow."""
    logits = torch.tensor([[-INF], [-200.0]]).repeat(1, 700)
    logits[:, [5, 333, 690]] = torch.tensor([0.0, -40.0, 1.0])
    edge = 1 / (1 + math.e)
    for uniform in (0.0, 1e-300, *(edge + step * 2e-8 for step in range(-4, 5)), ALMOST_ONE):
        assert set(draw(logits.to(backend.device), uniform).tolist()) <= {5, 333, 690}


@on_both
def test_the_ends_of_each_options_range(backend):
    logits = backend.tensor([1.0, 3.0, -INF, 3.0, 2.0], torch.float32).expand(200, -1)

    def drawn(**options):
        return set(sample(logits, **options).tolist())

    assert drawn(temperature=0) == drawn(temperature=0, top_k=3, top_p=0.9, min_p=0.1) == {1}
    assert drawn(temperature=1e-44) <= {1, 3}  # a GPU takes a denormal as 0
    assert drawn(top_k=1) == drawn(top_p=0) == drawn(min_p=1) == drawn(temperature=1e-30) == {1, 3}
    assert drawn(top_k=0, top_p=1, min_p=0) == drawn(top_k=2**62) == drawn(temperature=1e300) == {0, 1, 3, 4}


@each_filter
def test_the_formula_is_that_of_transformers(options):
    from transformers import generation

    warpers = dict(
        temperature=generation.TemperatureLogitsWarper,
        top_k=generation.TopKLogitsWarper,
        top_p=generation.TopPLogitsWarper,
        min_p=generation.MinPLogitsWarper,
    )
    scores = logits = 2 * torch.randn(50, 300, dtype=torch.float64)
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    torch.testing.assert_close(probabilities(logits, **options), scores.softmax(-1), rtol=1e-9, atol=0)


@on_both
@exhaustive_except(backend="cpu")
def test_each_row_has_its_own_options(backend):
    logits, uniform = backend.randn(3, 4, 300, dtype=torch.float32), torch.rand(3, 4, dtype=torch.float64)
    options = dict(
        temperature=torch.tensor([0.0, 0.5, 1.0, 2.0]),
        top_k=torch.tensor([[0], [3], [100]], dtype=torch.int32),
        top_p=torch.rand(3, 4),
        min_p=torch.tensor(0.03125, dtype=torch.bfloat16),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "rand", lambda *_, **__: uniform.to(backend.device))
        tokens = sample(logits, **{name: x.to(backend.device) for name, x in options.items()})
    for row in torch.ones(3, 4).nonzero().tolist():
        own = {name: x.expand(3, 4)[tuple(row)].item() for name, x in options.items()}
        assert tokens[tuple(row)].item() == draw(logits[tuple(row)], uniform[tuple(row)], **own).item()


@on_both
def test_any_shape_and_strides(backend):
    dense = backend.randn(2, 3, 2, 2, 37, dtype=torch.float32)
    uniform = torch.rand(dense.shape[:-1], dtype=torch.float64)
    expected = draw(dense, uniform, **FILTERS["all"])
    columns_apart = dense.movedim(-1, 0).contiguous().movedim(0, -1)
    for view in (surrounded_by_nan(dense), columns_apart):
        assert torch.equal(draw(view, uniform, **FILTERS["all"]), expected)
    assert torch.equal(draw(surrounded_by_nan(dense[0, 0]), uniform[0, 0], **FILTERS["all"]), expected[0, 0])
    assert sample(dense[0, 0, 0, 0]).shape == () and sample(dense[:0]).shape == (0, 3, 2, 2)
    assert sample(dense.requires_grad_()).dtype == torch.int64


@on_both
@exhaustive
def test_rows_past_2_to_the_31_and_the_largest_vocabulary(backend):
    logits = backend.randn(3, 50, dtype=torch.bfloat16)
    for dim in (0, 1):
        assert torch.equal(sample(spread_out(logits, dim), temperature=0), logits.argmax(-1))
    if not backend.is_emulated:
        widest = torch.zeros(2**24, dtype=torch.bfloat16, device=backend.device)
        assert draw(widest.expand(2, -1), [0.0, ALMOST_ONE], top_k=5).tolist() == [0, 2**24 - 1]


def test_a_token_depends_on_neither_the_threads_nor_the_other_rows():
    logits, uniform = torch.randn(9, 50_257), torch.rand(9, dtype=torch.float64)
    together = draw(logits, uniform, top_p=0.9)
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        assert torch.equal(draw(logits, uniform, top_p=0.9), together)
    finally:
        torch.set_num_threads(threads)
    assert [draw(*row, top_p=0.9).item() for row in zip(logits, uniform, strict=True)] == together.tolist()


def test_it_follows_the_generator():
    logits = torch.zeros(8, 1000)
    first, second = sample(logits), sample(logits)
    torch.manual_seed(0)
    assert torch.equal(sample(logits), first) and not torch.equal(first, second)
    state = torch.get_rng_state()
    assert torch.equal(sample(logits, generator=torch.Generator().manual_seed(0)), first)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="generator is on cpu: make one for meta"):
        sample(logits.to("meta"), generator=torch.Generator())


@on_both
@pytest.mark.parametrize("bad", [[0, NAN, 1], [0, INF, 1], [-INF, -INF, -INF], [NAN, NAN, NAN]], ids=str)
@pytest.mark.parametrize("options", [dict(temperature=0), FILTERS["all"]], ids=["best", "filtered"])
def test_a_row_without_a_distribution_raises_on_the_cpu_and_is_0_on_a_gpu(backend, bad, options):
    logits = backend.tensor([[0, 0, 50], bad], torch.float32)
    if backend.is_cpu:
        with pytest.raises(ValueError, match=r"logits\[1\] has a NaN or \+inf, or only -inf"):
            sample(logits, **options)
    else:
        assert sample(logits, **options).tolist() == [2, 0]


@on(*ONE_GPU)
@exhaustive
def test_a_gpu_draws_a_possible_token_whatever_an_options_tensor_holds(backend):
    bad = backend.tensor([NAN, INF, -INF, -1.0, 2.0], torch.float32)
    logits = backend.tensor([-INF, 1.0, 2.0, -INF], torch.float32).expand(5, 5, 5, -1)
    top_k = backend.tensor([-(2**63), -1, 0, 3, 2**63 - 1], torch.int64)
    tokens = sample(logits, temperature=bad[:, None, None], top_k=top_k, top_p=bad[:, None], min_p=bad)
    assert set(tokens.flatten().tolist()) == {1, 2}


LOGITS = torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("logits", "options", "error", "message"),
    [
        ([1.0], {}, TypeError, "logits must be a torch.Tensor"),
        (LOGITS.long(), {}, TypeError, "logits is torch.int64"),
        (LOGITS[0, 0], {}, ValueError, r"logits is \(\): give it a last dimension"),
        (LOGITS[:, :0], {}, ValueError, r"logits is \(2, 0\)"),
        (LOGITS[0, :1].expand(2**24 + 1), {}, ValueError, "1 to 16777216 tokens"),
        *((LOGITS, dict(temperature=x), ValueError, "temperature must be finite") for x in (-1, INF, NAN)),
        *((LOGITS, dict(top_k=x), TypeError, "top_k must be an integer") for x in (2.0, True)),
        *((LOGITS, dict(top_k=x), ValueError, "top_k must be a positive") for x in (-1, 2**63)),
        *((LOGITS, dict(top_p=x), ValueError, "top_p must be from 0 to 1") for x in (-0.1, 1.1, NAN)),
        (LOGITS, dict(min_p=2), ValueError, "min_p must be from 0 to 1"),
        (LOGITS, dict(min_p=[0.1, 0.2]), TypeError, "min_p must be a number"),
        (LOGITS, dict(top_k=torch.ones(2)), TypeError, "top_k is torch.float32"),
        (LOGITS, dict(top_p=torch.ones(2, 1)), ValueError, r"top_p is \(2, 1\).*broadcasts to \(2,\)"),
        (LOGITS, dict(top_p=torch.ones(2, device="meta")), ValueError, "top_p is on meta"),
        (LOGITS, dict(top_p=torch.tensor([0.5, NAN])), ValueError, "top_p must be from 0 to 1, not nan"),
        (LOGITS, dict(top_k=torch.tensor([-2, 1])), ValueError, "top_k must be a positive"),
        (LOGITS, dict(generator=0), TypeError, "generator must be a torch.Generator"),
    ],
)
def test_a_bad_argument_is_named(monkeypatch, logits, options, error, message):
    monkeypatch.setattr("fused_softmax.runtime.launching.background.start", lambda *_: None)  # none will run
    with pytest.raises(error, match=message):
        sample(logits, **options)


@pytest.mark.parametrize("target", [native_cpu(), Gpu.named("sm_90a")], ids=str)
def test_one_kernel_serves_all_numbers_batches_and_vocabularies(target):
    def calls():
        for shape in [(1, 32_000), (5, 50_257), (2, 3, 128_256)]:
            for options in FILTERS.values():
                sample(torch.empty(shape)[..., 1:], **options)

    assert len(kernels_of(calls, target)) == 1


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@exhaustive_except(compiler="aot_eager")
def test_it_compiles_to_one_graph_that_draws_anew(compiler):
    torch.compiler.reset()
    function = partial(sample, temperature=0.7, top_k=20, top_p=0.9)
    compiled = torch.compile(lambda x: function(x), fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(40, 90), (70, 130)]:
            logits = torch.randn(shape)
            first, second = compiled(logits), compiled(logits)
            assert not torch.equal(first, second)
            assert (probabilities(logits, **function.keywords).gather(-1, first[:, None]) > 0).all()


def test_opcheck_and_vmap():
    logits = torch.randn(6, 3, 50)
    given = dict(uniform=torch.rand(6, 3, dtype=torch.float64), top_k=9)
    opcheck(ops.sample, **ops.sample.arguments(SAMPLE, logits, 2, torch.int64, given))
    torch.manual_seed(1)
    mapped = torch.vmap(partial(sample, top_k=9), randomness="different")(logits)
    torch.manual_seed(1)
    assert torch.equal(mapped, sample(logits, top_k=9))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@exhaustive
def test_the_kernel_does_not_spill(arch, dtype):
    (spec,) = kernels_of(lambda: sample(torch.empty(2, 50_257, dtype=dtype)), Gpu.named(arch))
    assembly = sass.assemble(spec, arch)
    assert not assembly.spilled_bytes and not assembly.complaints
