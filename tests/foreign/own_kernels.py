"""A broad sample of the library's own GPU kernels: every program, dtype and kind of option."""

import re

import torch
from torch.nn.attention.flex_attention import create_block_mask

import fused_softmax
from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, flex_attention
from fused_softmax.emulator.ptx import PtxKernel
from fused_softmax.runtime.compiling import cuda_code
from fused_softmax.runtime.targets import Gpu, target_of
from fused_softmax.tools.check import all_families
from fused_softmax.tools.isolation import compile_all
from fused_softmax.tools.precompile import kernels_of
from tests.foreign.forms import form_of


def own_forms(arch):
    """Each instruction form in the sample's PTX for `arch`, with the title of a kernel that has it."""
    with fused_softmax.emulate(arch):
        emulated = target_of(torch.device("cpu"))
    specs = kernels_of(_calls, Gpu.named(arch))
    assert compile_all(emulated, specs) == {}
    forms = {}
    for spec in specs:
        ptx = cuda_code.ptx(cuda_code.translation(spec, arch), arch)
        for name in re.findall(r"\.entry (\w+)", ptx):
            kernel = PtxKernel(ptx, name)
            forms |= {form_of(instruction, kernel): spec.title for instruction in kernel.instructions}
    return forms


def _calls():
    for family in all_families():
        family.launch()
    _row_calls()
    _training_calls()
    _serving_calls()


def _leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def _row_calls():
    wide = _leaf(3, 2**16, dtype=torch.float64)
    fused_softmax.log_softmax(wide).sum().backward()
    x = _leaf(8, 999, dtype=torch.float16)
    fused_softmax.softmax(x, mask=x > 0, bias=x.detach(), causal=True).sum().backward()
    for op in ("argmax", "std", "prod", "min", "logsumexp"):
        fused_softmax.reduce(x.detach().float(), op)
    target = torch.zeros(8, dtype=torch.int64)
    options = dict(label_smoothing=0.1, softcap=30.0, z_loss=1e-4)
    fused_softmax.cross_entropy(x, target, torch.ones(999), **options).backward()
    fused_softmax.kl_divergence(x, x.detach()).sum().backward()


def _training_calls():
    x = _leaf(1, 256, 2, 64, dtype=torch.float16)
    bias, sink = _leaf(1, 2, 256, 256, dtype=x.dtype), _leaf(2, dtype=x.dtype)
    options = dict(attn_mask=bias, alibi_slopes=torch.ones(2), learnable_sink=sink, dropout_p=0.1)
    flash_attn_func(x, x, x, **options).sum().backward()
    flash_attn_func(x, x, x, deterministic=True).sum().backward()
    exact = _leaf(1, 256, 2, 64, dtype=torch.float32)
    flash_attn_func(exact, exact, exact).sum().backward()
    widest = _leaf(1, 256, 2, 512)
    flash_attn_func(widest, widest, widest).sum().backward()

    table = _leaf(32, dtype=torch.float32)

    def score_mod(score, batch, head, query, key):
        smooth = score.sin() + score.erf() + score.atan() + score.abs().log1p().sqrt() + score.exp() ** score
        return smooth.floor() + score.round().fmod(3) + table[(query - key).abs() // 7 % 32]

    heads = x.transpose(1, 2)
    block_mask = create_block_mask(lambda batch, head, query, key: key <= query, None, None, 256, 256, "cpu")
    flex_attention(heads, heads, heads, score_mod, block_mask).sum().backward()


def _serving_calls():
    new = torch.zeros(2, 1, 2, 64, dtype=torch.bfloat16)
    lengths, edges = torch.zeros(2, dtype=torch.int32), torch.arange(3, dtype=torch.int32)
    angles = torch.zeros(256, 16, dtype=new.dtype)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        cache = torch.zeros(2, 256, 2, 64, dtype=dtype)
        flash_attn_with_kvcache(new, cache, cache.clone(), new, new, angles, angles, cache_seqlens=lengths)
    pages, table = torch.zeros(32, 16, 2, 64, dtype=new.dtype), torch.zeros(2, 16, dtype=torch.int32)
    flash_attn_varlen_func(new[:, 0], pages, pages, edges, seqused_k=lengths, block_table=table, num_splits=2)
