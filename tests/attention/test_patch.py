"""`patch_pytorch`, under models that others wrote."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import activate_flash_attention_impl
from torch.nn.functional import scaled_dot_product_attention as imported_early

from attention import patch_pytorch
from fused_softmax.reference import relative_error
from fused_softmax.runtime.launching import binding
from tests.forking import forked
from tests.support import exhaustive, quick

X = torch.linspace(-2, 2, 2 * 3 * 5 * 8).view(2, 3, 5, 8).sin()
CALLS = [
    lambda x: imported_early(x, x, x, is_causal=True, scale=0.3),
    lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], x[0, 0, :, :5] > 0, enable_gqa=True),
    lambda x: x.softmax(1),
    lambda x: F.softmax(x, -1, dtype=torch.float64),
    lambda x: torch.nn.LogSoftmax(-1)(x),
]


def profiled(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.events()}


def assert_alike_on_our_kernels(model, run, *expected):
    def train():
        torch.manual_seed(0)
        out = run()
        grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()), materialize_grads=True)
        return out, torch.cat([grad.flatten() for grad in grads])

    with patch_pytorch():
        ours, names = profiled(train)
    assert names >= {f"fused_softmax::{name}" for name in expected}
    theirs, names = profiled(train)
    assert not any("fused_softmax" in name for name in names)
    assert all(relative_error(a, b) < 2e-5 for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_every_spelling_in_every_mode_and_thread(launches, call, mode):
    def run():
        with mode():
            return call(X.clone())

    expected = run()
    with patch_pytorch(), ThreadPoolExecutor(1) as thread:
        actual = thread.submit(run).result()
    count = len(launches)
    assert count and torch.equal(run(), expected) and len(launches) == count
    torch.testing.assert_close(actual, expected, **{"atol": 0.01, "rtol": 0} if actual.itemsize == 2 else {})


def test_pytorchs_layers_in_training_and_in_inference(launches):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, dropout=0, batch_first=True)
    model, x, padding = (
        torch.nn.TransformerEncoder(layer, 2),
        torch.randn(2, 20, 32),
        torch.arange(40).view(2, 20) > 33,
    )
    assert_alike_on_our_kernels(model, lambda: model(x, src_key_padding_mask=padding), "attention_backward")
    launches.clear()
    with torch.no_grad():
        expected = model.eval()(x, src_key_padding_mask=padding)
        with patch_pytorch():
            torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)
            launches.clear()
            with mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False):
                actual = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual[~padding], expected[~padding])
    assert len(launches) == 2


def test_a_diffusers_model():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 32),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    x, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16)
    assert_alike_on_our_kernels(model, lambda: model(x, 5, text).sample, "attention", "attention_backward")


@pytest.mark.parametrize("fused", [True, False])
def test_a_timm_vision_transformer(fused):
    timm = pytest.importorskip(
        "timm"
    )  # it needs torchvision, whose usual build needs a CUDA build of PyTorch
    model = timm.models.VisionTransformer(32, 8, embed_dim=48, depth=2, num_heads=3, num_classes=9)
    for block in model.blocks:
        block.attn.fused_attn = fused
    x, name = torch.randn(2, 3, 32, 32), "attention" if fused else "softmax"
    assert_alike_on_our_kernels(model, lambda: model(x), name, f"{name}_backward")


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda x: imported_early(*[x.double()] * 3), "query is torch.float64"),
        (lambda x: imported_early(*[x.repeat(1, 1, 1, 99)] * 3), "the head dimension is over 512"),
        (lambda x: x[:0].softmax(1), "a tensor is empty"),
    ],
)
def test_what_we_do_not_support_stays_pytorchs_and_says_why_once(caplog, call, why):
    expected = call(X.clone())
    with patch_pytorch(), caplog.at_level(logging.WARNING, "fused_softmax"):
        for _ in range(2):
            torch.testing.assert_close(call(X.clone()), expected, rtol=1e-4, atol=1e-4)
    (line,) = [record.message for record in caplog.records if "stays PyTorch's" in record.message]
    assert why in line


@pytest.mark.parametrize("call", CALLS)
def test_an_error_of_ours_is_not_hidden_by_pytorchs_kernel(call):
    broken = mock.patch.object(binding, "load", side_effect=ValueError("the kernel is broken"))
    with patch_pytorch(), broken, pytest.raises(ValueError, match="the kernel is broken"):
        call(X)


@quick
def test_handles_overlap_and_undo_everything(launches):
    def state():
        names = ("_softmax", "_log_softmax_backward_data", "_scaled_dot_product_flash_attention_for_cpu")
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]

    before, first, second = state(), patch_pytorch(), patch_pytorch()
    first.remove()
    first.remove()
    x = X.clone().requires_grad_()
    out = imported_early(x, x, x)
    second.remove()
    assert len(launches) == 1 and state() == before
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, imported_early(x, x, x))))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="it cannot be deactivated")
def test_as_a_flash_attention_implementation(launches):
    activate_flash_attention_impl("fused_softmax")
    CALLS[0](X)
    torch.nn.attention.restore_flash_attention_impl()
    CALLS[0](X)
    assert [spec.title for spec, _ in launches] == ["CpuDecode"]


def test_under_compile_and_torch_func(launches):
    def both(x):
        return CALLS[0](x).log_softmax(-1).sin().sum()

    torch.compiler.reset()
    compiled, per_sample = (
        torch.compile(both, fullgraph=True, backend="aot_eager"),
        torch.func.vmap(torch.func.grad(both)),
    )
    expected = both(X), per_sample(X[:, None])
    with patch_pytorch():
        torch.testing.assert_close(compiled(X), expected[0])
        assert len(launches) == 2
        torch.testing.assert_close(per_sample(X[:, None]), expected[1])
    launches.clear()
    assert torch.equal(compiled(X), expected[0]) and not launches


def test_dynamo_does_not_trace_the_patch(launches):
    @torch.compiler.disable(recursive=False)
    def left_to_python(x):
        return x.softmax(1)

    graphs = []
    compiled = torch.compile(
        lambda x: left_to_python(x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    with patch_pytorch():
        compiled(X)
    assert len(launches) == 1 and not graphs


@exhaustive
def test_inductor_finds_the_strides_that_it_expects(launches):
    def train(attend):
        x = X.clone().requires_grad_()
        out = attend(x.permute(1, 2, 0, 3))
        return out, *torch.autograd.grad(out.sin().sum(), x)

    with patch_pytorch():
        actual = train(torch.compile(CALLS[0], fullgraph=True))
    assert len(launches) == 2
    torch.testing.assert_close(actual, train(CALLS[0]))


def test_patching_prints_nothing():
    code = "import attention, torch\nwith attention.patch_pytorch(): torch.ones(3).softmax(0)"
    assert forked("-c", code, FUSED_SOFTMAX_QUIET=1).stderr == ""
