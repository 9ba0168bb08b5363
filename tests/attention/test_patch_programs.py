"""Programs that lean on more than PyTorch's values: its strides, its saved tensors and its derivatives."""

import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd.functional import hessian, jacobian
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from attention import patch_pytorch
from fused_softmax.reference import relative_error
from tests.attention.patching import TOLERANCES, assert_unchanged, with_gradients

sdpa = F.scaled_dot_product_attention


def leaf(*shape):
    return torch.randn(shape or (2, 3, 5, 8), requires_grad=True)


def self_attention(x, *arguments, **options):
    return sdpa(x, x, x, *arguments, **options)


FUNCTIONS = {
    "softmax": partial(torch.softmax, dim=-1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
    "fused attention": self_attention,
    "3D attention": lambda x: self_attention(x[0]),
    "attention with dropout": partial(self_attention, dropout_p=0.5),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.bmm.default, torch.ops.aten._softmax.default])


@each_function
@pytest.mark.parametrize(
    "options",
    [
        dict(use_reentrant=True),
        dict(use_reentrant=False),
        dict(use_reentrant=False, context_fn=saving_products),
    ],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_a_checkpoint_may_cross_the_patchs_edge(launches, function, options, patched):
    def gradient(run, around_forward=nullcontext, around_backward=nullcontext):
        torch.manual_seed(0)
        x = leaf()
        with around_forward():
            out = run(x)
        with around_backward():
            out.backward(torch.randn_like(out))
        return x.grad

    actual = gradient(partial(checkpoint, function, **options), **{f"around_{patched}": patch_pytorch})
    assert launches
    assert relative_error(actual, gradient(function)) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_either_backward_follows_the_other_forward_where_rows_see_no_key(launches, patched):
    x, mask = leaf(), torch.ones(5, 5).tril(-2).bool()
    with patch_pytorch() if patched == "forward" else nullcontext():
        out = self_attention(x, mask)
    with patch_pytorch() if patched == "backward" else nullcontext():
        actual = torch.autograd.grad(out.sum(), x)
    assert len(launches) == 1
    torch.testing.assert_close(actual, torch.autograd.grad(self_attention(x, mask).sum(), x))


@pytest.mark.parametrize(
    "part",
    [
        lambda: leaf(2, 3, 5, 16).chunk(2, -1)[1],
        lambda: leaf(2, 3, 9, 8)[:, :, 2:7],
        lambda: leaf(1, 3, 5, 8).expand(2, -1, -1, -1),
    ],
    ids=["chunk", "slice", "expansion"],
)
def test_a_result_can_be_viewed(launches, part):
    assert assert_unchanged(lambda: self_attention(part()).view(-1, 8), launches)


@pytest.mark.parametrize("around_export", [nullcontext, patch_pytorch])
def test_an_exported_layer(launches, around_export):
    inputs, options = (torch.randn(5, 2, 16),) * 3, {"need_weights": False}
    with around_export():
        program = torch.export.export(nn.MultiheadAttention(16, 2), inputs, options).run_decompositions({})
    assert "fused_softmax" not in program.graph_module.code
    assert assert_unchanged(lambda: program.module()(*inputs, **options), launches)


@each_function
@pytest.mark.parametrize("edited", ["result", "input"])
def test_an_edit_before_backward_is_allowed_or_refused_as_in_pytorch(launches, function, edited):
    def program():
        x = leaf()
        tensors = {"input": x.clone()}
        tensors["result"] = function(tensors["input"])
        tensors[edited] += 1
        return with_gradients(tensors["result"], x)

    assert assert_unchanged(program, launches, may_fail=True)


@pytest.mark.parametrize("made_in", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("shape", [(2, 3, 5, 8), (3, 5, 8)])
def test_a_boolean_mask_is_not_saved(launches, made_in, shape):
    def program():
        x = leaf(*shape)
        with made_in():
            mask = torch.rand(5, 5) < 0.7
        out = self_attention(x, mask)
        with made_in():
            mask.logical_not_()
        return with_gradients(out, x)

    assert assert_unchanged(program, launches)


def gradient_penalty(function, x):
    (grad,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


def jvp_of_vjp(function, x):
    out, vjp = torch.func.vjp(function, x)
    return torch.func.jvp(vjp, (out.cos(),), (out.sin(),))


def under_math(function, x):
    with sdpa_kernel(SDPBackend.MATH):
        return gradient_penalty(function, x)


def flops(function, x):
    with FlopCounterMode(display=False) as counter:
        function(x).sum().backward()
    return torch.tensor(counter.get_total_flops())


def traced(function, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda x: function(x), x, check_trace=False), file)
    file.seek(0)
    return torch.jit.load(file)(x)


TRANSFORMS = {
    "gradient penalty": gradient_penalty,
    "gradient penalty under math": under_math,
    "vectorized jacobian": lambda function, x: jacobian(function, x, vectorize=True),
    "vectorized hessian": lambda function, x: hessian(lambda x: function(x).sin().sum(), x, vectorize=True),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),)),
    "jvp of vjp": jvp_of_vjp,
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "vmap": lambda function, x: torch.func.vmap(function, randomness="different")(torch.stack([x, -x])),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "flops": flops,
    "trace": traced,
}
# PyTorch's fused attention has neither a second derivative nor a forward mode.
REFUSED_IF_FUSED = ("gradient penalty", "vectorized hessian", "jvp", "jvp of vjp")


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_function
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_and_transforms_are_pytorchs(launches, function, name):
    may_fail = function is self_attention and name in REFUSED_IF_FUSED
    ran_ours = assert_unchanged(lambda: TRANSFORMS[name](function, leaf(1, 2, 5, 8)), launches, may_fail)
    assert ran_ours or may_fail


def test_a_gradient_penalty_through_a_default_layer(launches):
    def program():
        return gradient_penalty(nn.TransformerEncoderLayer(16, 2), leaf(5, 2, 16))

    assert assert_unchanged(program, launches)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_inference_fast_path(launches, mode):
    @mode()
    def program(**mask):
        layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
        for parameter in layer.self_attn.parameters():
            parameter.normal_(std=0.3)  # or the biases are 0
        x = torch.randn(5, 3, 16).transpose(0, 1)
        return layer(x, **mask), layer.self_attn(x, x, x, need_weights=False)

    assert assert_unchanged(program, launches)
    assert len(launches) == 2
    assert_unchanged(partial(program, src_key_padding_mask=torch.arange(15).view(3, 5) > 8), launches)
    assert len(launches) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors(launches):
    @torch.no_grad()
    def program():
        sequences = [torch.randn(3, 16), torch.randn(5, 16)]
        layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
        results = [layer(torch.nested.nested_tensor(sequences))]
        for layout in (torch.strided, torch.jagged):
            x = torch.nested.nested_tensor([each.view(-1, 2, 8) for each in sequences], layout=layout)
            heads_first = x.transpose(1, 2)
            results += [
                x.softmax(-1),
                self_attention(heads_first if layout == torch.jagged else heads_first.contiguous()),
            ]
        return [each.unbind() for each in results]

    assert assert_unchanged(program, launches)


def test_a_causal_bias(launches):
    def program():
        q, k = leaf(2, 3, 2, 8), leaf()
        return with_gradients(sdpa(q, k, k, causal_lower_right(2, 5)), (q, k))

    assert assert_unchanged(program, launches)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "fused attention"])
def test_fake_cuda_tensors_need_no_gpu(launches, name):
    with patch_pytorch(), FakeTensorMode():
        out = FUNCTIONS[name](torch.empty(2, 3, 5, 8, device="cuda"))
    assert out.is_cuda and out.shape == (2, 3, 5, 8) and not launches
