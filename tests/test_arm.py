"""Which SIMD level an Arm processor gets, and problems small enough for qemu, where `.ci/arm` runs them.

Their sizes leave part of a vector, a block and a step over. They hold on any processor.
"""

import pytest
import torch

from attention import flash_attn_with_kvcache, reference
from attention.kernels.cpu.specs import CpuDecode
from fused_softmax import softmax
from fused_softmax.runtime.targets import cpu, supported_simd_levels
from tests.attention.problems import check_with_gradients, inputs
from tests.fused_softmax.rows.problems import assert_matches
from tests.support import INF, NAN, assert_accurate, assert_values, on, surrounded_by_nan

for_both_products = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.mark.parametrize(
    ("implementer", "capabilities", "levels"),
    [
        ("0x41", 0x1F201, ["neon_bf16", "neon", "portable"]),
        ("0x41", 0x1B201, ["neon", "portable"]),
        ("0x61", 0x1F201, ["neon", "portable"]),
    ],
    ids=["with", "without", "apple"],
)
def test_the_levels_of_an_arm_processor(monkeypatch, tmp_path, implementer, capabilities, levels):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text(f"processor\t: 0\nCPU implementer\t: {implementer}\nCPU architecture: 8\n\n")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(cpu, "_CPUINFO", cpuinfo)
    monkeypatch.setattr(cpu, "_arm_capabilities", lambda: capabilities)
    assert supported_simd_levels() == levels


@on("cpu")
@for_both_products
def test_attention_and_its_gradients(backend, dtype):
    for queries, keys, dim in [(70, 173, 16), (19, 37, 141), (33, 9, 10), (45, 70, 64)]:
        tensors = inputs(backend, queries, keys, dim, kv_heads=1, dtype=dtype)
        check_with_gradients(*map(surrounded_by_nan, tensors), causal=True)


@on("cpu")
@for_both_products
def test_decode(backend, launches, dtype):
    for keys, dim, heads in [(301, 64, 8), (37, 131, 14), (5, 7, 2)]:
        q, k, v = map(surrounded_by_nan, inputs(backend, 1, keys, dim, heads, dtype=dtype))
        exact, plain = (
            reference.attention(q, k, v, causal=True, dtype=to)[0] for to in (torch.float64, dtype)
        )
        assert_accurate(flash_attn_with_kvcache(q, k, v, causal=True, num_splits=1), exact, plain)
    assert CpuDecode in {type(spec) for spec, _ in launches}


@on("cpu")
def test_every_8_bit_code_is_read_as_bfloat16(backend):
    """With one key, the result is its value."""
    v = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).view(4, 1, 1, 64)
    out = flash_attn_with_kvcache(backend.randn(4, 1, 1, 64, dtype=torch.bfloat16), torch.zeros_like(v), v)
    torch.testing.assert_close(out, v.bfloat16(), rtol=0, atol=0, equal_nan=True)


@on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_softmax(backend, dtype):
    for width in [3, 17, 1001]:
        x = surrounded_by_nan(3 * backend.randn(5, width, dtype=dtype))
        assert_matches(softmax(x), "softmax", x)
    special = backend.tensor([[0, -INF, -200], [-INF] * 3, [0, NAN, 1], [INF, 0, 1], [-6e4, 6e4, 0]], dtype)
    assert_values(softmax(special), special.double().softmax(-1).to(dtype))
