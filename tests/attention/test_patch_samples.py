"""`patch_pytorch` changes speed and nothing else: on PyTorch's own test samples, and on random calls."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.attention.patching import assert_unchanged, with_gradients
from tests.support import exhaustive_except

DTYPES = ["float32", "bfloat16", "float16", "float64"]
# Each OpInfo, with the least share of its samples that must run our kernels. The rest are empty tensors,
# or fused attention in float64.
OPS = {
    "softmax": 0.8,
    "log_softmax": 0.8,
    "_softmax_backward_data": 1,
    "nn.functional.softmin": 0.8,
    "masked.softmax": 0.7,
    "masked.log_softmax": 0.7,
    "masked.softmin": 0.7,
    "torch.ops.aten._safe_softmax.default": 1,
    "nn.functional.cross_entropy": 1,
    "nn.functional.scaled_dot_product_attention": 0.9,
    "nn.functional.multi_head_attention_forward": 1,
}
MODULES = [
    "Softmax",
    "Softmax2d",
    "Softmin",
    "LogSoftmax",
    "CrossEntropyLoss",
    "MultiheadAttention",
    "TransformerEncoderLayer",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "Transformer",
]


def op_infos(name):
    from torch.testing._internal.common_methods_invocations import op_db  # it takes seconds

    return [info for info in op_db if info.name == name]


def module_info(name):
    from torch.testing._internal.common_modules import module_db

    (info,) = [info for info in module_db if info.name == f"nn.{name}"]
    return info


def run_op(info, sample):
    inputs = (sample.input, sample.args, sample.kwargs)
    return with_gradients(info(sample.input, *sample.args, **sample.kwargs), inputs)


def run_module(info, sample, training):
    """The parameters' gradients are one vector, because some of them are zero but for rounding."""
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module.train(training)
    args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
    with torch.set_grad_enabled(training):
        results, grads = with_gradients(module(*args, **kwargs), (args, kwargs, list(module.parameters())))
    flat = [grad.flatten() for grad in grads if grad is not None]
    return results, torch.cat(flat) if flat else None


def ran_attention(launches):
    return any("q" in tensors for _, tensors in launches)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
@exhaustive_except(
    name=["softmax", "log_softmax", "nn.functional.scaled_dot_product_attention"], dtype="float32"
)
def test_opinfo_samples(launches, name, dtype):
    ran = []
    fused = 0
    for info in op_infos(name):
        for sample in info.sample_inputs("cpu", getattr(torch, dtype), requires_grad=True):
            for variant in (sample, sample.noncontiguous()):
                ran.append(assert_unchanged(partial(run_op, info, variant), launches))
                fused += ran_attention(launches)
    print(f"{sum(ran)} of {len(ran)} calls ran our kernels, {fused} of them fused attention")
    assert ran and sum(ran) >= OPS[name] * len(ran)
    if name.endswith("scaled_dot_product_attention") and dtype != "float64":
        assert fused >= 4  # PyTorch fuses the 4D samples that are contiguous and have no dropout


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODULES)
@exhaustive_except(name=["Softmax", "TransformerEncoderLayer"])
def test_module_samples(launches, name, training):
    info = module_info(name)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=training, training=training
    )
    ran = [assert_unchanged(partial(run_module, info, each, training), launches) for each in samples]
    print(f"{sum(ran)} of {len(ran)} calls ran our kernels")
    assert ran and all(ran)


def test_error_inputs(launches):
    """Of all these functions and modules, PyTorch has error inputs for few. `BAD_CALLS` makes up for that."""
    programs = []
    for info in (info for name in OPS for info in op_infos(name) if info.error_inputs_func):
        programs += [partial(run_op, info, each.sample_input) for each in info.error_inputs("cpu")]
    for info in (info for info in map(module_info, MODULES) if info.module_error_inputs_func):
        errors = info.module_error_inputs_func(
            info, "cpu", torch.float32, requires_grad=False, training=False
        )
        programs += [partial(run_module, info, each.module_error_input, False) for each in errors]
    assert programs
    for program in programs:
        assert_same_error(program, launches)


def assert_same_error(program, launches):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)):
        program()
    assert_unchanged(program, launches, may_fail=True)


sdpa, aten = F.scaled_dot_product_attention, torch.ops.aten
flash = aten._scaled_dot_product_flash_attention_for_cpu
BAD_CALLS = [
    lambda x: x.softmax(4),
    lambda x: x.log_softmax(-5),
    lambda x: x.long().softmax(0),
    lambda x: x.cfloat().log_softmax(0),
    lambda x: aten._softmax(x.half(), 0, True),
    lambda x: aten._softmax_backward_data(x, x, 4, x.dtype),
    lambda x: aten._softmax_backward_data(x, x.double(), 3, x.dtype),
    lambda x: sdpa(x, x.half(), x),
    lambda x: sdpa(x, x[..., :4], x),
    lambda x: sdpa(x, x[:, :2], x[:, :2]),
    lambda x: sdpa(x, x[:, :3], x[:, :3], enable_gqa=True),
    lambda x: sdpa(x[0, 0], x[0, 0], x[0, 0], enable_gqa=True),
    lambda x: sdpa(x, x, x, torch.ones(5, 6)),
    lambda x: sdpa(x, x, x, torch.ones(5, 5).half()),
    lambda x: sdpa(x, x, x, torch.ones(5, 5).long()),
    lambda x: sdpa(x[0], x[0], x[0], torch.ones(5, 5), is_causal=True),
    lambda x: sdpa(x, x, x, dropout_p=1.5),
    lambda x: sdpa(*[x.long()] * 3),
    lambda x: (
        torch.nn.MultiheadAttention(16, 2, batch_first=True)
        .eval()
        .requires_grad_(False)(*[x[0]] * 3, need_weights=False)
    ),
    lambda x: flash(x[0], x[0], x[0]),
    lambda x: flash(x, x, x, 0.5),
    lambda x: flash(x, x, x[..., :4]),
    lambda x: flash(x, x, x, attn_mask=torch.ones(4, 5, 5)),
    lambda x: flash(x, x, x, attn_mask=torch.ones(5, 5).bool()),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_a_bad_call_gets_pytorchs_error(launches, call):
    assert_same_error(partial(call, torch.randn(2, 4, 5, 8)), launches)


def in_a_random_layout(rng, shape, dtype):
    """Permuted, with gaps, or expanded. The last dimension stays innermost, as PyTorch's kernels ask."""
    order = [*rng.sample(range(3), 3), 3]
    x = torch.empty_permuted([size + rng.choice([0, 0, 3]) for size in shape], order, dtype=dtype).normal_()
    batch, heads = (1 if rng.random() < 0.1 else size for size in shape[:2])
    x = x[:batch, :heads, : shape[2], -shape[3] :]
    return x.expand(shape).requires_grad_(rng.random() < 0.8)


def random_attention(rng, dtype):
    batch, kv_heads, group = (rng.randint(1, 3) for _ in range(3))
    queries, keys, heads = rng.choice([1, 5, 70]), rng.choice([6, 9, 70]), kv_heads * group
    q = in_a_random_layout(rng, (batch, heads, queries, 8), dtype)
    k, v = (in_a_random_layout(rng, (batch, kv_heads, keys, 8), dtype) for _ in range(2))
    mask_shape = rng.choice([(queries, keys), (batch, 1, 1, keys), (1, heads, queries, keys)])
    mask = None
    if rng.random() < 0.5:
        mask = rng.choice([torch.randn(mask_shape, dtype=dtype), torch.rand(mask_shape) < 0.8])
    is_causal = queries > 1 and rng.random() < 0.4  # with one key, gradients would be nothing but rounding
    options = dict(is_causal=is_causal, scale=rng.choice([None, 0.2]), enable_gqa=group > 1)
    return lambda: with_gradients(sdpa(q, k, v, mask, **options), (q, k, v))


@pytest.mark.parametrize("dtype", DTYPES[:3])
@exhaustive_except(dtype="float32")
def test_random_attention_calls(launches, dtype):
    rng = random.Random(0)
    for _ in range(100):
        assert_unchanged(random_attention(rng, getattr(torch, dtype)), launches)
        assert ran_attention(launches)
