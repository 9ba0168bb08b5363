"""Which back end serves a call, and whether its specs tell the truth about its kernels."""

import pytest

from attention.kernels.sm90.specs import BARRIER_BYTES, HopperSpec
from attention.kernels.variant import Variant
from attention.plan.backends import chosen_kernel
from attention.plan.gpu.tiles import KernelCase
from attention.plan.protocols import Program
from fused_softmax.runtime.compiling import cuda_code
from fused_softmax.runtime.launching.cuda.host import HostProgram
from fused_softmax.runtime.targets import VECTOR_BYTES, Gpu
from tests.support import exhaustive_except

FLOAT8 = "float8_e4m3fn"
CASES = {
    "forward": KernelCase(Program.FORWARD, Variant("bfloat16"), (64, 64)),
    "unequal forward": KernelCase(Program.FORWARD, Variant("bfloat16"), (192, 128)),
    "float32 forward": KernelCase(Program.FORWARD, Variant("float32"), (64, 64)),
    "8-bit decode": KernelCase(Program.DECODE, Variant("bfloat16", float8=FLOAT8), (128, 128)),
    "wide decode": KernelCase(Program.DECODE, Variant("bfloat16"), (512, 512)),
    "latent decode": KernelCase(Program.DECODE, Variant("bfloat16", latent=True), (576, 512)),
    "8-bit latent decode": KernelCase(
        Program.DECODE, Variant("bfloat16", float8=FLOAT8, latent=True), (576, 512)
    ),
    "backward": KernelCase(Program.BACKWARD, Variant("bfloat16"), (64, 64)),
    "backward of 256": KernelCase(Program.BACKWARD, Variant("bfloat16"), (256, 256)),
    "float32 backward": KernelCase(Program.BACKWARD, Variant("float32"), (64, 64)),
    "wide backward": KernelCase(Program.BACKWARD, Variant("bfloat16"), (512, 512)),
}


def test_hopper_hands_on_float32_and_the_wide_heads_that_lack_registers():
    kernels = {name: chosen_kernel(Gpu.named("sm_90a"), case) for name, case in CASES.items()}
    handed_on = {name for name, spec in kernels.items() if not isinstance(spec, HopperSpec)}
    assert handed_on == {"float32 forward", "float32 backward", "8-bit latent decode", "wide backward"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", CASES)
@exhaustive_except(dict(name="forward"), dict(name="backward"), dict(name="8-bit decode"))
def test_a_spec_knows_the_shared_memory_that_its_kernel_asks_for(name, arch):
    spec = chosen_kernel(Gpu.named(arch), CASES[name])
    _, geometry = HostProgram(cuda_code.translation(spec, arch)).last_block()
    unused = spec.shared_bytes - geometry.dynamic_shared_bytes
    if isinstance(spec, HopperSpec):
        assert 0 <= unused < BARRIER_BYTES
    else:  # TileLang does not allocate the padding after a float32 tile's last row
        assert unused == VECTOR_BYTES * sum(tile.dtype == "float32" for tile in spec.tiles if tile)
