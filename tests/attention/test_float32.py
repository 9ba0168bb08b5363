"""float32 attention on GPUs, and its accuracy everywhere."""

import random
from itertools import product

import pytest
import torch

from attention import flash_attn_func
from attention.kernels.variant import Variant
from attention.plan.backends import candidates
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from fused_softmax.runtime.targets import LIMITS, Gpu
from tests.attention.problems import check_with_gradients, inputs, scalars
from tests.attention.test_kvcache import Decoder
from tests.support import GPUS, ONE_GPU, assert_as_promised, exhaustive, exhaustive_except, on, quick


@on(*GPUS, "sm_86")
@pytest.mark.parametrize("dim", [20, 64, 96, 128, 160, 256])
@exhaustive_except(backend="sm_90a", dim=64)
def test_forward_and_backward(backend, dim):
    check_with_gradients(*inputs(backend, 140, 100, dim, heads=4, dtype=torch.float32), causal=True)


@on(*ONE_GPU)
@exhaustive
def test_packed_sequences_with_options(backend):
    q, k, v = inputs(backend, 70, 90, heads=4, batch=2, dtype=torch.float32)
    options = {"attn_mask": torch.randn(1, 4, 70, 90).to(q), "learnable_sink": torch.randn(4).to(q)}
    check_with_gradients(q, k, v[..., :40], [(70, 90), (33, 20)], softcap=4.0, window_size=(50, 9), **options)


@on(*ONE_GPU)
def test_a_paged_cache(backend):
    """20 floats are aligned for a load, and yet need padding."""
    decoder = Decoder(backend, ["paged", "halves"], [0, 127, 400], dims=(64, 20), dtype=torch.float32)
    decoder.check_step(1, 1, num_splits=1, judge=assert_as_promised)
    decoder.check_step(2, 5, num_splits=3, judge=assert_as_promised, causal=True)


@on(*ONE_GPU)
def test_long_sums_do_not_drift_and_every_nan_survives(backend):
    q, k, v = inputs(backend, 40, 3000, heads=1, kv_heads=1, dtype=torch.float32)
    check_with_gradients(q / 9, k, v + 5)
    values = scalars(backend, [1, 1]).float()
    for bits in (2**31 - 1, -1, 0x7F800001):
        values.view(torch.int32)[0, 0, 0, 0] = bits
        out = flash_attn_func(q[:, :, :1] * 0, values.nan_to_num(), values)
        assert out[..., 0].isnan().all() and (out[..., 1:] == 1).all()


@on("cpu", *ONE_GPU)
def test_every_small_problem_is_within_the_promise(backend):
    rng = random.Random(1)
    for _ in range(500 if backend.is_cpu else 40):
        sizes = rng.choice([1, 2, 3, 9, 20, 70]), rng.choice([1, 2, 3, 5, 17, 40, 100])
        tensors = inputs(
            backend, *sizes, rng.choice([4, 16, 40, 128]) if backend.is_cpu else 64, dtype=torch.float32
        )
        check_with_gradients(*tensors, judge=assert_as_promised, causal=rng.random() < 0.5)


@pytest.mark.parametrize("arch", [f"sm_{capability}" for capability in LIMITS])
@quick
def test_every_head_dimension_fits_every_gpu(arch):
    for program, *dims in product(
        (Program.FORWARD, Program.DECODE, Program.BACKWARD), *[range(32, 257, 32)] * 2
    ):
        assert candidates(Gpu.named(arch), KernelCase(program, Variant("float32"), tuple(dims))), (
            program,
            dims,
        )
