"""`python -m fused_softmax compile`, and the cache that it makes for shipping."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from fused_softmax.runtime.targets import Gpu, device_arch, native_cpu
from fused_softmax.tools.precompile import kernels_of, usual_kernels
from tests.forking import forked
from tests.support import python

COMPILE = ("-m", "fused_softmax", "compile")
# As NVIDIA's data sheets have them: the capability, the SMs and a block's most shared bytes.
DEVICES = {
    "sm_80": (8, 0, 108, 166912),
    "sm_86": (8, 6, 72, 101376),
    "sm_87": (8, 7, 16, 166912),
    "sm_89": (8, 9, 142, 101376),
    "sm_90a": (9, 0, 114, 232448),
    **dict.fromkeys(("sm_100", "sm_100a"), (10, 0, 148, 232448)),
    "sm_103": (10, 3, 160, 232448),
    "sm_110": (11, 0, 20, 232448),
    **dict.fromkeys(("sm_120", "sm_120a"), (12, 0, 170, 101376)),
    "sm_121": (12, 1, 48, 101376),
}


def real_device(arch):
    names = ("major", "minor", "multi_processor_count", "shared_memory_per_block_optin")
    properties = SimpleNamespace(name=arch, **dict(zip(names, DEVICES[arch], strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return Gpu.of_device(0)


def model_calls(dtype, paged, **options):
    """Training, prefill and decoding, on other shapes than `compile` uses."""
    q, kv = (torch.zeros(2, 300, heads, 64, dtype=dtype, requires_grad=True) for heads in (8, 2))
    edges, lengths = torch.tensor([0, 100, 600], dtype=torch.int32), torch.tensor([5, 9], dtype=torch.int32)
    flash_attn_func(q, kv, kv, **options).sum().backward()
    packed = [x.flatten(0, 1) for x in (q, kv, kv)]
    flash_attn_varlen_func(*packed, edges, edges, 500, 500, **options).sum().backward()
    q, kv, table = q.detach(), kv.detach(), torch.arange(128, dtype=torch.int32).view(2, 64)
    cache = torch.zeros(*((128, 64) if paged else (2, 4096)), 2, 64, dtype=dtype)
    options["block_table"] = table if paged else None
    for count in (1, 3, 7, 12, 300):
        new = kv[:, :count]
        flash_attn_with_kvcache(q[:, :count], cache, cache, new, new, cache_seqlens=lengths, **options)
        flash_attn_with_kvcache(q[:, :count], cache, cache, cache_seqlens=20, **options)
    if paged:
        flash_attn_varlen_func(q.flatten(0, 1), cache, cache, edges, edges, 500, 500, **options)
        q, new = q.flatten(0, 1), kv.flatten(0, 1)
        flash_attn_varlen_func(q, cache, cache, edges, seqused_k=lengths, **options)
        ragged = dict(cache_seqlens=lengths, cu_seqlens_q=edges, cu_seqlens_k_new=edges)
        flash_attn_with_kvcache(q, cache, cache, new, new, **ragged, **options)


@pytest.mark.parametrize("arch", ["cpu", *DEVICES])
@pytest.mark.parametrize(
    "model",
    [{}, dict(causal=True, softcap=30.0, window=(128, 0)), dict(causal=True, sinks=True, paged=True)],
    ids=["plain", "Gemma", "gpt-oss"],
)
def test_a_real_device_finds_a_models_kernels_among_those_compiled_for_its_kind(arch, model, tables):
    named, real = [native_cpu()] * 2 if arch == "cpu" else (Gpu.named(device_arch(arch)), real_device(arch))
    options = dict(causal=True, softcap=model.get("softcap", 0.0), window_size=model.get("window", (-1, -1)))
    options["learnable_sink"] = torch.zeros(8).half() if model.get("sinks") else None
    needed = kernels_of(lambda: model_calls(torch.float16, model.get("paged"), **options), real)
    assert str(named) == str(real)
    assert len(needed) > 4 and not set(needed) - set(usual_kernels(named, torch.float16, [], [64], **model))


def test_a_shipped_cache_serves_a_gpu_with_neither_a_compiler_nor_tilelang(tmp_path):
    made, shipped = tmp_path / "made", tmp_path / "shipped"
    no_toolkit = dict(PATH="", CUDA_HOME="/no/such/cuda", CUDA_PATH="/no/such/cuda")
    arguments = ("--device", "sm_120a", "--rows", "9", "64", "--head-dims")
    done = python(*COMPILE, *arguments, FUSED_SOFTMAX_CACHE=made, **no_toolkit)
    assert len(list(made.glob("*.cubin"))) == int(done.stdout.split()[0]) > 0
    shutil.move(made, shipped)
    use = """
import sys, torch, fused_softmax
from fused_softmax.runtime.compiling import nvrtc
from fused_softmax.runtime.targets import Gpu
from fused_softmax.tools.precompile import kernels_of
nvrtc.library, gpu = None, Gpu.named("sm_120")
x = torch.zeros(9, 64, dtype=torch.bfloat16, requires_grad=True)
print(len([gpu.load(spec) for spec in kernels_of(lambda: fused_softmax.softmax(x).backward(x), gpu)]))
assert "tilelang" not in sys.modules
"""
    done = python("-c", use, PATH="", FUSED_SOFTMAX_CACHE=shipped)
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_after_compiling_for_the_cpu_the_usual_calls_need_no_compiler():
    python(*COMPILE, "--device", "cpu", "--dtype", "float32", "--rows", "70", "300")
    calls = """
import sys, torch, attention, fused_softmax
x, q = torch.randn(70, 300, requires_grad=True), torch.randn(2, 90, 4, 40, requires_grad=True)
(fused_softmax.softmax(x).sum() + fused_softmax.cross_entropy(x, torch.arange(70))).backward()
attention.flash_attn_func(q, q, q, window_size=(9, 0)).sum().backward()
attention.flash_attn_with_kvcache(q[:, :1], *torch.zeros(2, 2, 9, 4, 40), q[:, :1], q[:, :1], cache_seqlens=3)
assert "tilelang" not in sys.modules
"""
    assert python("-c", calls, PATH="").stderr == ""


def test_a_bad_option_is_named():
    assert "softcap" in forked(*COMPILE, "--device", "sm_80", "--softcap", "-1", fails=True).stderr
