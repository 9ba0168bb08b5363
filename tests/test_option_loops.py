"""What softcap, a bias and ALiBi cost in Hopper's main loops, counted beside FlashAttention 4's."""

from functools import partial

import pytest

from attention.kernels.variant import Variant
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from benchmarks import flash4, main_loops, sass
from benchmarks.iterations import count_iterations
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.isolation import isolated
from tests.support import exhaustive, exhaustive_except

# FlashAttention 4.0.0b43's unmasked and masked iterations, and the scores that a thread has in them.
# From `python -m benchmarks.codegen --loops`.
FLASH4 = {
    "forward 64 softcap": (1454, 1576, 64),
    "forward 128 softcap": (1525, 1619, 64),
    "forward 256 softcap": (1181, 1226, 40),
    "backward 64 softcap": (2107, 2107, 64),
    "backward 128 softcap": (1101, 1101, 32),
    "backward 256 softcap": (635, 635, 12),
    "forward 64 bias": (1003, 1121, 64),
    "forward 128 bias": (1025, 1117, 64),
    "forward 256 bias": (860, 895, 40),
    "backward 64 bias": (1367, 1367, 64),
    "backward 128 bias": (769, 769, 32),
    "backward 256 bias": (540, 540, 12),
    "forward 64 ALiBi": (764, 872, 64),
    "forward 128 ALiBi": (794, 886, 64),
    "forward 256 ALiBi": (704, 740, 40),
    "backward 64 ALiBi": (1007, 1007, 64),
    "backward 128 ALiBi": (591, 591, 32),
    "backward 256 ALiBi": (469, 469, 12),
}


def counts(kernel):
    return count_iterations(kernel.listing), kernel.queries * kernel.keys // kernel.threads


@pytest.mark.parametrize("name", FLASH4)
@exhaustive_except(
    name=["forward 128 softcap", "backward 128 softcap", "forward 128 bias", "backward 128 bias"]
)
def test_an_option_costs_at_most_1_3_times_flash_attention_4s_loop(name):
    kernel = main_loops.our_kernel(*main_loops.CASES[name])
    found, scores = counts(kernel)
    unmasked, masked, their_scores = FLASH4[name]
    assert found.unmasked.total() / scores <= 1.3 * unmasked / their_scores
    assert found.masked.total() / scores <= 1.3 * masked / their_scores
    assert kernel.listing.stack_bytes == 0
    if "bias" in name:  # a loop over chunks of the scores would be counted only once
        assert found.unmasked["LDG"] == scores


@exhaustive
@pytest.mark.parametrize("name", ["forward 128 softcap", "forward 128 ALiBi", "backward 128 bias"])
def test_flash_attention_4s_counts_are_as_recorded(name):
    obstacle = flash4.obstacle()
    if obstacle:
        pytest.skip(obstacle)
    found, scores = counts(isolated(partial(flash4.compile_kernel, *main_loops.CASES[name]), 600))
    assert (found.unmasked.total(), found.masked.total(), scores) == pytest.approx(FLASH4[name], rel=0.05)


@exhaustive
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("program", ["forward", "backward", "decode"])
@pytest.mark.parametrize("mask", ["attn_mask", "key_mask"])
def test_a_masked_static_cache_does_not_spill(mask, program, dim):
    variant = Variant("float16", ((mask, "bool"), ("cache_seqlens", "int32")))
    spec = chosen_kernel(Gpu.named(main_loops.ARCH), KernelCase(Program(program), variant, (dim, dim)))
    assert sass.assemble(spec, main_loops.ARCH).spilled_bytes == 0
