"""The mma.sync kernels' main loops beside FlashAttention 2's, and the code that reads those."""

import subprocess

import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from benchmarks import flash2, mma_loops
from benchmarks.mma_loops import LoopCost
from tests.support import exhaustive, exhaustive_except, python
from tests.test_main_loops import WEIGHTS, arm, listing

# FlashAttention 2 in PyTorch 2.14.1, from `python -m benchmarks.codegen --loops --torch-cuda FILE`: per MMA
# the other instructions and the shared bytes, and the resident warps. sm_89 runs sm_86's code.
PEER = {
    "sm_80": {
        "forward": [(5.49, 176, 8), (3.64, 192, 8), (2.48, 320, 8)],
        "backward": [(3.33, 269, 8), (2.19, 256, 8), (2.13, 301, 8)],
        "decode": [(5.96, 328, 8), (3.84, 336, 8), (2.99, 352, 4)],
    },
    "sm_86": {
        "forward": [(5.48, 176, 8), (4.39, 224, 8), (2.58, 352, 4)],
        "backward": [(3.46, 294, 8), (2.67, 294, 8), (3.14, 352, 8)],
        "decode": [(5.97, 328, 4), (3.84, 336, 4), (2.99, 352, 4)],
    },
    "sm_120": {
        "forward": [(6.04, 176, 8), (4.45, 192, 4), (3.32, 352, 4)],
        "backward": [(4.08, 294, 8), (3.26, 294, 8), (3.66, 352, 8)],
        "decode": [(6.53, 328, 4), (4.70, 336, 4), (4.00, 352, 4)],
    },
}
DIMS = 64, 128, 256
# Our shared bytes where they exceed the peer's by over 5%. docs/performance.md gives the reasons.
KNOWN_EXCESS = {
    ("sm_86", "backward", 64): 312,
    ("sm_120", "backward", 64): 312,
    ("sm_120", "forward", 128): 224,
}


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("program", ["forward", "backward", "decode"])
@pytest.mark.parametrize("arch", PEER)
@exhaustive_except(dict(arch="sm_80", dim=128), dict(arch="sm_86", program="backward", dim=128))
def test_a_main_loop_is_as_lean_as_flash_attention_2s(arch, program, dim):
    instructions, shared_bytes, warps = PEER[arch][program][DIMS.index(dim)]
    ours = mma_loops.our_cost(program, dim, arch)
    assert ours.instructions <= 1.05 * instructions
    assert ours.shared_bytes <= KNOWN_EXCESS.get((arch, program, dim), 1.05 * shared_bytes)
    assert ours.spilled_bytes == 0 and ours.resident_warps >= warps
    assert mma_loops.our_bank_conflicts(program, dim, arch) == 0


def test_a_loops_cost_is_counted_per_mma():
    loads = "LDSM.16.M88.4 R4, [R2]; LDSM.16.MT88.2 R4, [R2]; @!PT LDS RZ, [RZ]; STS [R2], R4;"
    copy = arm("last", "LDGSTS.E.BYPASS.128 [R5], [R14.64], P0;")
    rescale = arm("kept", "FMUL R8, R8, R9;" * 6)
    body = (
        f"main: {'HMMA.16816.F32.BF16 R0, R4, R8, R0;' * 2} {loads} {copy} {rescale} {WEIGHTS} @P0 BRA main;"
    )
    cost = LoopCost.of(listing(body), 64, 32, 128, 40 * 1024, "sm_86")
    assert cost == LoopCost("64 x 32 on 128", 12 / 2, 18 / 2, (512 + 256 + 128 + 512) / 2, 16, 8)


def test_a_subroutine_hides_no_spill():
    subroutine = "EIATTR_FRAME_SIZE\n.word index@(slow_division)\n.word 0x00\n"
    assert type(listing(""))(subroutine + listing("").text).stack_bytes == 16


STAND_IN = """
namespace cutlass { struct half_t; struct bfloat16_t; }
template <class> struct Flash_kernel_traits;
template <int, int, int, int, bool, bool, class T, class = Flash_kernel_traits<T>>
struct Flash_fwd_kernel_traits;
namespace pytorch_flash {
struct Params { float* x; int i; };
template <class Traits, bool, bool kCausal, bool, bool, bool, bool, bool, bool>
__global__ void flash_fwd_kernel(Params p) {
  volatile float stack[kCausal ? 64 : 8];
  stack[p.i] = 1, *p.x = stack[0];
}
#define KERNEL(causal) template __global__ void flash_fwd_kernel< \\
  Flash_fwd_kernel_traits<128, 128, 64, 4, false, false, cutlass::bfloat16_t>, \\
  0, causal, 0, 0, 1, 1, 0, 0>(Params);
KERNEL(0)
KERNEL(1)
}
"""


@exhaustive
def test_the_peers_kernel_is_picked_out_of_a_library(tmp_path):
    (tmp_path / "peer.cu").write_text(STAND_IN)
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 86)]
    command = [find_nvidia_binary_utility("nvcc"), "-fatbin", *targets, "peer.cu", "-o", "peer.fatbin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (kernel,) = flash2.kernels(tmp_path / "peer.fatbin", [("forward", 128)], "sm_80").values()
    assert (kernel.listing.stack_bytes, kernel.shared_bytes) == (32, 64 * 1024)
    with pytest.raises(LookupError, match="no forward of FlashAttention 2 for heads of 128 on sm_86"):
        flash2.kernels(tmp_path / "peer.fatbin", [("forward", 128)], "sm_86")


@exhaustive
def test_the_command_says_when_it_has_no_peer(tmp_path):
    options = "--loops", "--arch", "sm_80", "--only", "decode 128", "--torch-cuda", tmp_path / "none.so"
    printed = python("-m", "benchmarks.codegen", *options).stdout
    assert "| decode 128 " in printed and "FlashAttention 2 is left out" in printed
