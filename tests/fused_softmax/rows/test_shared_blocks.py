"""Row kernels and attention are made of the same blocks: break one, and every program that needs it changes.

Programs are traced but never compiled, so no broken kernel reaches the cache.
"""

import functools
import inspect
from unittest import mock

import pytest
import torch

from attention import flash_attn_func
from fused_softmax import (
    cross_entropy,
    kl_divergence,
    log_softmax,
    logsumexp,
    reduce,
    softmax,
    token_log_probs,
)
from fused_softmax.blocks import Band, Bounds, Fragment, OnlineSoftmax
from fused_softmax.blocks.conditional_softmax import ConditionalSoftmax
from fused_softmax.runtime.targets import Gpu, native_cpu
from fused_softmax.tools.precompile import kernels_of

GPU, HOPPER, CPU = Gpu.named("sm_80"), Gpu.named("sm_90a"), native_cpu()
ROW_CALLS = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "cross_entropy": lambda x: cross_entropy(x, torch.zeros(len(x), dtype=torch.int64)),
    "entropy": lambda x: token_log_probs(x, torch.zeros(len(x), dtype=torch.int64), return_entropy=True),
    "kl_divergence": lambda x: kl_divergence(x, x),
}
CALLS = ROW_CALLS | {
    "causal softmax": functools.partial(softmax, causal=True),
    "sum": lambda x: reduce(x, "sum"),
    "attention": lambda x: flash_attn_func(*[x.new_zeros(1, 256, 1, 64).float()] * 3, causal=True),
    "16-bit attention": lambda x: flash_attn_func(*[x.new_zeros(1, 256, 1, 64)] * 3, causal=True),
}


def changes(name, target, block, method, shape=(512, 1000), launch=0, broken=None):
    """Whether the call's program changes when `block.method` becomes `broken`, or by default runs twice."""
    spec = kernels_of(lambda: CALLS[name](torch.empty(shape, dtype=torch.bfloat16)), target)[launch]
    sound, original = spec.build().script(), inspect.getattr_static(block, method)
    assert spec.build().script() == sound

    def twice(self, *arguments, **options):
        return [original.__get__(self)(*arguments, **options) for _ in range(2)][-1]

    with mock.patch.object(block, method, broken or twice):
        return spec.build().script() != sound


@pytest.mark.parametrize("target", [GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("name", [*ROW_CALLS, "attention", "sum"])
@pytest.mark.parametrize("half", ["update_max", "exponentiate"])
def test_there_is_one_softmax_step(target, name, half):
    assert changes(name, target, OnlineSoftmax, half) == (name != "sum")


@pytest.mark.parametrize("target", [GPU, HOPPER], ids=str)
@pytest.mark.parametrize(
    ("block", "method"),
    [(ConditionalSoftmax, "update"), (OnlineSoftmax, "_raise_max"), (Fragment, "fold_own")],
    ids=["conditional step", "shared maximum", "fragment"],
)
def test_every_gpu_has_the_same_conditional_step_in_16_bits(target, block, method):
    assert changes("16-bit attention", target, block, method)


@pytest.mark.parametrize("name", [*ROW_CALLS, "attention", "sum"])
@pytest.mark.parametrize("method", ["row_max", "fold_own"])
def test_a_gpu_reduces_scores_as_a_fragment(name, method):
    assert changes(name, GPU, Fragment, method) == (name != "sum")


@pytest.mark.parametrize(
    ("name", "target", "shape", "launch"),
    [
        pytest.param("cross_entropy", GPU, (512, 8192), 0, id="lanes"),
        pytest.param("softmax", GPU, (512, 8192), 0, id="warps"),
        pytest.param("softmax", HOPPER, (2, 65536), 0, id="cluster"),
        pytest.param("logsumexp", GPU, (2, 2**20), 1, id="split"),
        pytest.param("log_softmax", CPU, (2, 2**20), 1, id="split on the CPU"),
    ],
)
def test_the_parts_of_a_row_merge_by_the_online_softmax(name, target, shape, launch):
    assert changes(name, target, OnlineSoftmax, "merge_parts", shape, launch)


@pytest.mark.parametrize(
    ("name", "target", "mask"),
    [("causal softmax", GPU, Band), ("causal softmax", CPU, Band), ("softmax", GPU, Bounds)],
    ids=["gpu band", "cpu band", "gpu bounds"],
)
def test_rows_are_masked_by_the_masks(name, target, mask):
    assert changes(name, target, mask, "keeps", broken=lambda *_: True)
