"""Forward mode and second derivatives: their values, and that what is not computed is an error."""

import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.flop_counter import FlopCounterMode

from attention import (
    MultiheadAttention,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flex_attention,
    merge_attention_states,
    sparse_attention,
)
from attention.kernels.sm80.specs import MmaHvp, MmaJvp
from attention.kernels.variant import Variant
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from attention.plan.sm80.tiles import hvp_candidates, jvp_candidates
from benchmarks import sass
from benchmarks.memory import peak_bytes
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
from tests.attention.derivatives import (
    ROUTES,
    check_derivatives,
    forward_mode,
    forward_over_reverse,
    reverse_over_reverse,
)
from tests.attention.problems import check_with_gradients, dense, inputs, random_gradients
from tests.attention.test_options import survivors_of
from tests.support import (
    INF,
    NAN,
    ONE_GPU,
    Sweep,
    exhaustive,
    exhaustive_except,
    on,
    quick_for,
    surrounded_by_nan,
)
from tests.transforms.functions import assert_agree

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
BOTH_KERNELS = (forward_mode, reverse_over_reverse)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.__name__)
@exhaustive_except(dict(backend="cpu"), dict(backend="sm_80", route=list(BOTH_KERNELS)))
@quick_for(backend="cpu")
def test_causal_gqa_where_some_rows_see_no_key(backend, route):
    check_derivatives(*inputs(backend, 150, 135, heads=4, batch=2), routes=[route], causal=True)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.__name__)
@exhaustive_except(
    dict(backend="cpu", route=forward_over_reverse), dict(backend="sm_90a", route=forward_mode)
)
def test_all_options_at_once(backend, route):
    lengths = [(140, 100), (0, 30), (70, 135)]
    bias = backend.randn(1, 4, 140, 135).masked_fill(torch.rand(140, 135).to(backend.device) < 0.2, -INF)
    check_derivatives(
        *inputs(backend, 140, 135, heads=4, batch=3),
        routes=[route],
        lengths=lengths,
        window_size=(60, 20),
        softcap=3.0,
        learnable_sink=backend.randn(4, dtype=torch.float32),
        alibi_slopes=backend.randn(3, 4, dtype=torch.float32).abs() / 16,
        attn_mask=bias,
        dropout_p=0.25,
        survivors=survivors_of(backend, (3, 4, 140, 135), 0.25),
    )


def curved(table):
    def score_mod(score, b, h, i, j):
        near = (score * table[h, i - j]).tanh() + score**2 / 4
        return torch.where(j > 3, near, score * table[h, 0].sigmoid() / (1 + score.abs()))

    return score_mod


@exhaustive_except(backend="cpu")
def test_mods_and_the_tensors_that_they_capture(backend):
    check_derivatives(
        *inputs(backend, 70, 90),
        table=backend.randn(2, 160, dtype=torch.float32),
        score_mod=curved,
        mask_mod=lambda b, h, i, j: (i + j) % 3 != 0,
    )


@pytest.mark.parametrize(
    "option", ["boolean mask", "bias per key", "sink per query", "chunks", "negative scale"]
)
@on("cpu", *ONE_GPU)
@exhaustive
def test_one_option(backend, option):
    options = {
        "boolean mask": dict(
            attn_mask=(torch.rand(70, 90) < torch.linspace(0, 1, 70)[:, None]).to(backend.device)
        ),
        "bias per key": dict(attn_mask=backend.randn(2, 1, 1, 90), deterministic=True),
        "sink per query": dict(learnable_sink=backend.randn(2, 2, 70, dtype=torch.float32), causal=True),
        "chunks": dict(attention_chunk=32),
        "negative scale": dict(softmax_scale=-0.1),
    }
    check_derivatives(*inputs(backend, 70, 90, batch=2), **options[option])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dims", [(36, 20), (128, 128), (192, 128), (256, 256), (576, 512)], ids=str)
@on("cpu", "sm_90a")
@exhaustive_except(
    dict(backend="cpu", dtype=torch.float32), dict(backend="cpu", dtype=torch.bfloat16, dims=(36, 20))
)
def test_dtypes_and_head_dimensions(backend, dtype, dims):
    q, k, _ = inputs(backend, 70, 100, dims[0], kv_heads=1, dtype=dtype)
    check = partial(
        check_derivatives, q, k, backend.randn(1, 100, 1, dims[1], dtype=dtype), routes=BOTH_KERNELS
    )
    if backend.is_cpu or (dtype, dims[0]) != (torch.float32, 576):
        check(causal=True)
        return
    with pytest.raises(RuntimeError, match="too little shared memory"):
        check()


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_random_problems(backend):
    rng, judge = random.Random(0), Sweep()
    for _ in range(12 if backend.is_cpu else 4):
        kv_heads = rng.choice([1, 2])
        sizes = rng.randint(1, 300), rng.randint(8, 300), 64, kv_heads * rng.choice([1, 3]), kv_heads
        tensors = map(surrounded_by_nan, inputs(backend, *sizes, batch=rng.choice([1, 2])))
        window = rng.choice([-1, rng.randint(4, 99)]), rng.choice([-1, 0, 7])
        check_derivatives(*tensors, routes=[rng.choice(ROUTES)], window_size=window, judge=judge)
    judge.check()


@on("cpu")
def test_many_threads_take_the_keys_in_chunks(backend):
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        check_derivatives(*inputs(backend, 260, 2500, 16, heads=1, kv_heads=1), routes=[reverse_over_reverse])
    finally:
        torch.set_num_threads(before)


@on("cpu", *ONE_GPU)
@exhaustive_except(backend="cpu")
def test_keys_behind_every_window_are_never_read(backend):
    tensors = inputs(backend, 20, 200)
    tangents = [torch.randn_like(x) for x in tensors]
    attend, upstream = partial(dense, window_size=(30, 0)), random_gradients(tensors[0], tensors[2])
    clean = [route(attend, tensors, tuple(tangents), upstream) for route in BOTH_KERNELS]
    for x in (*tensors[1:], *tangents[1:]):
        x[:, :150] = NAN
    for route, expected in zip(BOTH_KERNELS, clean, strict=True):
        torch.testing.assert_close(
            route(attend, tensors, tuple(tangents), upstream), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0)], ids=["no queries", "no keys"])
@on("cpu")
def test_empty_problems(backend, sizes):
    routes = (forward_mode, forward_over_reverse)
    check_derivatives(*inputs(backend, *sizes), routes=routes, learnable_sink=backend.randn(2))


@exhaustive_except(backend="cpu")
def test_the_gradient_of_alibi_slopes(backend):
    q, k, v = inputs(backend, 140, 135, batch=2)
    for shape in [(2,), (2, 2)]:
        check_with_gradients(
            q, k, v, causal=True, alibi_slopes=(torch.rand(shape) / 16).to(q.device).requires_grad_()
        )


@on("cpu", *ONE_GPU)
@exhaustive
def test_a_block_mask(backend):
    def keeps(b, h, i, j):
        return (i // 128 != 1) & ((j < 100) | (j >= 256))

    block_mask = create_block_mask(keeps, None, None, 300, 300, backend.device)
    tensors = inputs(backend, 300, 300)
    arguments = tensors, tuple(map(torch.randn_like, tensors)), random_gradients(tensors[0], tensors[2])

    def flex(*heads):
        out, lse = flex_attention(*(x.transpose(1, 2) for x in heads), block_mask=block_mask, return_lse=True)
        return out.transpose(1, 2), lse

    for route in BOTH_KERNELS:
        torch.testing.assert_close(route(flex, *arguments), route(partial(dense, mask_mod=keeps), *arguments))


@on(*ONE_GPU)
@exhaustive
def test_a_deterministic_second_derivative_repeats(backend):
    tensors = inputs(backend, 400, 70, heads=4, kv_heads=1)
    arguments = tensors, tuple(map(torch.randn_like, tensors)), random_gradients(tensors[0], tensors[2])
    first, second = (reverse_over_reverse(partial(dense, deterministic=True), *arguments) for _ in range(2))
    assert all(map(torch.equal, first, second))


# PyTorch's interfaces, on a loss of one tensor that is q, k and v.


def small_formula(q, k, v, causal, learnable_sink):
    """PyTorch's logsumexp cannot be differentiated in reverse within a dual level."""
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5).exp().tril()
    total = weights.sum(3) + learnable_sink.exp()[:, None]
    return torch.einsum("bhqk,bkhd->bqhd", weights / total[..., None], v), total.log()


def small_loss(attend):
    def loss(x):
        out, lse = attend(x, x.sin(), x.cos(), causal=True, learnable_sink=x[0, 0, :, 0])
        return out.sin().sum() + lse.square().sum()

    return loss


def with_duals(loss, x, tangent):
    """A backward pass inside the dual level, with grad mode off, and then one through the tangent."""
    x = x.clone().requires_grad_()
    with forward_ad.dual_level():
        value = loss(forward_ad.make_dual(x, tangent))
        (gradient,) = torch.autograd.grad(value, x, retain_graph=True)
        slope = forward_ad.unpack_dual(value).tangent
        return forward_ad.unpack_dual(gradient).tangent, torch.autograd.grad(slope, x)[0]


INTERFACES = {
    "hessian": lambda loss, x, t: hessian(loss)(x),
    "jacrev of jacrev": lambda loss, x, t: jacrev(jacrev(loss))(x),
    "jacrev of jacfwd": lambda loss, x, t: jacrev(jacfwd(loss))(x),
    "functional.hessian": lambda loss, x, t: functional.hessian(loss, x),
    "functional.hvp": lambda loss, x, t: functional.hvp(loss, x, t),
    "functional.vhp": lambda loss, x, t: functional.vhp(loss, x, t),
    "functional.jvp": lambda loss, x, t: functional.jvp(loss, x, t),
    "dual tensors": with_duals,
}


@pytest.mark.parametrize("name", INTERFACES)
def test_an_interface(name):
    x, tangent = torch.randn(2, 1, 3, 2, 4)
    losses = small_loss(dense), small_loss(small_formula)
    assert_agree(*(INTERFACES[name](loss, x, tangent) for loss in losses))


def test_a_third_derivative_is_an_error():
    loss, x = small_loss(dense), torch.randn(1, 3, 2, 4)

    def derivative(function):
        return lambda x: grad(function)(x).square().sum()

    def along(function):
        return lambda x: jvp(function, (x,), (x,))[1]

    for inner in (derivative(derivative(loss)), derivative(along(loss)), along(derivative(loss))):
        for outer in (derivative, along):
            with pytest.raises(NotImplementedError, match=r"no third derivative|over forward mode"):
                outer(inner)(x)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        functional.hvp(loss, x.requires_grad_(), x.detach(), create_graph=True)[1].sum().backward()
    with pytest.raises(NotImplementedError, match="no forward mode over forward mode"):
        along(along(loss))(x.detach())


def test_what_cannot_carry_a_tangent_refuses_it():
    x, indices = torch.randn(1, 3, 2, 8), torch.zeros(1, 3, 1, 1, dtype=torch.int32)
    for function, message in [
        (lambda y: sparse_attention(y, x, x, indices), "only a first derivative"),
        (lambda y: flash_attn_with_kvcache(y, x, x), "KV cache"),
        (
            lambda y: flash_attn_func(x, x, x, softmax_scale=y.sum()),
            "softmax_scale has a forward-mode tangent",
        ),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            jvp(function, (x,), (x,))
    with pytest.raises(NotImplementedError, match="only a first derivative"):
        grad(lambda y: grad(lambda z: sparse_attention(z, z, z, indices).sum())(y).sum())(x)


@exhaustive
def test_tokens_outside_every_sequence_get_zeros():
    x, edges = torch.randn(9, 2, 8), torch.tensor([1, 4, 7], dtype=torch.int32)

    def attend(x):
        return flash_attn_varlen_func(x, x, x, edges, edges, 3, 3)

    for result in (jvp(attend, (x,), (x,))[1], functional.vhp(lambda x: attend(x).sin().sum(), x, x)[1]):
        assert not result[[0, 7, 8]].any() and result[1:7].all()


def test_merged_parts_have_the_wholes_tangent():
    def in_parts(q, k, v):
        parts = [dense(q, k[:, keys], v[:, keys]) for keys in (slice(4), slice(0), slice(4, None))]
        return merge_attention_states(*zip(*parts, strict=True))

    tensors, tangents = torch.randn(2, 3, 1, 9, 2, 8)
    assert_agree(*(jvp(f, tuple(tensors), tuple(tangents))[1] for f in (in_parts, dense)))


@exhaustive
def test_a_gradient_penalty_through_the_layer():
    theirs = torch.nn.MultiheadAttention(16, 2)
    ours = MultiheadAttention(16, 2)
    ours.load_state_dict(theirs.state_dict())
    x, padding = torch.randn(5, 2, 16, requires_grad=True), torch.arange(10).view(2, 5) > 7

    def penalty_gradient(layer, **options):
        (slope,) = torch.autograd.grad(
            layer(x, x, x, padding, **options)[0].sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), layer.in_proj_weight)

    assert_agree(penalty_gradient(ours, need_weights=False), penalty_gradient(theirs))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
@exhaustive_except(compiler="aot_eager")
def test_a_compiled_tangent_is_not_dropped(compiler):
    """A compiled graph enters forward mode without telling Python. The residual would hide a lost tangent."""

    def block(x):
        return x + flash_attn_func(x, x.sin(), x.cos(), causal=True)

    def by_jvp(x):
        return torch.mul(*jvp(block, (x,), (x.flip(1),))).sum()

    def by_duals(x):
        with forward_ad.dual_level():
            return torch.mul(*forward_ad.unpack_dual(block(forward_ad.make_dual(x, x.flip(1))))).sum()

    x = torch.randn(1, 9, 2, 8, requires_grad=True)
    values = [f(x) for f in (torch.compile(by_jvp, fullgraph=True, backend=compiler), by_jvp)]
    assert_agree(*((value, *torch.autograd.grad(value, x)) for value in values))
    with pytest.raises(RuntimeError, match=r"use torch\.func\.jvp"):
        torch.compile(by_duals, fullgraph=True, backend=compiler)(x)


# Their cost


def test_one_kernel_gives_the_output_and_its_tangent(launches):
    x = torch.randn(1, 3, 2, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter, forward_ad.dual_level():
        flash_attn_func(forward_ad.make_dual(x, x.detach()), x, x)
    assert len(launches) == 1 and counter.get_total_flops() == 6 * 2 * 3 * x.numel()


def test_memory_is_linear():
    def peak(length):
        tensors = tuple(torch.randn(3, 1, length, 1, 16))
        upstream = random_gradients(tensors[0], tensors[2])
        return peak_bytes(
            lambda: [route(dense, tensors, tensors, upstream) for route in ROUTES], torch.device("cpu")
        )

    assert peak(2000) <= 11 * peak(200)


@pytest.mark.parametrize(
    ("arch", "dtype", "widest"),
    [
        ("sm_86", "bfloat16", 416),
        ("sm_86", "float32", 192),
        ("sm_90a", "bfloat16", 512),
        ("sm_90a", "float32", 480),
    ],
)
def test_the_manuals_widest_heads_fit(arch, dtype, widest):
    def fits(dim):
        case = KernelCase(Program.HVP, Variant(dtype), (dim, dim))
        return all(each(Gpu.named(arch), case) for each in (jvp_candidates, hvp_candidates))

    assert [dim for dim in range(32, 513, 32) if fits(dim)] == list(range(32, widest + 1, 32))


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90a"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@exhaustive_except(arch="sm_80", dim=64)
def test_no_kernel_spills(arch, dim):
    x = torch.zeros(1, 1, 1, dim, dtype=torch.bfloat16)
    second = partial(reverse_over_reverse, dense, (x, x, x), (x, x, x), random_gradients(x, x))
    specs = [spec for spec in kernels_of(second, Gpu.named(arch)) if isinstance(spec, MmaJvp | MmaHvp)]
    assert [sass.assemble(spec, arch).spilled_bytes for spec in specs] == [0, 0]
