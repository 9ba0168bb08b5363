"""Signatures, errors and memory."""

import inspect

import pytest
import torch

import attention
from attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, merge_attention_states
from fused_softmax.runtime.launching import binding
from tests.forking import forked
from tests.support import python, quick

X = torch.ones(2, 5, 4, 32)
OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FLASH_ATTN_2 = {
    "func": f"q k v {OPTIONS}",
    "qkvpacked_func": f"qkv {OPTIONS}",
    "kvpacked_func": f"q kv {OPTIONS}",
    "varlen_func": "q k v cu_seqlens_q cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None "
    f"{OPTIONS} block_table=None",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
    "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
    "return_softmax_lse=False",
}


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("name", FLASH_ATTN_2)
@quick
def test_the_arguments_are_flash_attns(name):
    parameters = inspect.signature(getattr(attention, f"flash_attn_{name}")).parameters.values()
    positional = [p.replace(annotation=p.empty) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert [str(p).replace(" ", "") for p in positional] == FLASH_ATTN_2[name].split()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a torch.Tensor"),
        ({"q": X.double()}, TypeError, "q is torch.float64: use one of"),
        ({"k": X.half()}, TypeError, "k is torch.float16 but q is torch.float32"),
        ({"v": X.to("meta")}, ValueError, "v is on meta: move it to cpu"),
        ({"k": X[0]}, ValueError, r"k must be \(batch, seq, heads, dim\)"),
        ({"k": X[:1], "v": X[:1]}, ValueError, "k must have q's batch size"),
        ({"v": X[:, :3]}, ValueError, "v must have k's"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "q's 4 heads must be a multiple of k's 3"),
        ({"q": torch.ones(2, 5, 4, 577)}, ValueError, "q's head dimension must be from 1 to 576"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be from"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a number"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
        ({"window_size": (-2, 0)}, ValueError, "window_size must hold integers"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        ({"softcap": -1}, ValueError, "softcap must be from 0"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes must broadcast to"),
        ({"learnable_sink": torch.ones(1)}, ValueError, "learnable_sink must be"),
        ({"attn_mask": torch.ones(5, 4)}, ValueError, "attn_mask must broadcast to"),
        ({"attn_mask": torch.ones(5, 5).long()}, TypeError, "attn_mask is torch.int64"),
    ],
)
@quick
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(**{"q": X, "k": X, "v": X, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X}, ValueError, r"q must be \(total, heads, dim\)"),
        ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"cu_seqlens_q": torch.tensor([0, 2, 5])}, TypeError, "cu_seqlens_q is torch.int64"),
        ({"cu_seqlens_k": int32(0, 2, 5).to("meta")}, ValueError, "cu_seqlens_k is on meta"),
        ({"cu_seqlens_k": int32(0, 5)}, ValueError, "cu_seqlens_k must have q's batch size 2"),
        ({"cu_seqlens_q": int32()}, ValueError, "cu_seqlens_q is empty"),
        ({"cu_seqlens_q": int32(0, 3, 2)}, ValueError, "cu_seqlens_q must hold running totals"),
        ({"cu_seqlens_k": int32(0, 3, 6)}, ValueError, "cu_seqlens_k must end at or before"),
        ({"max_seqlen_q": 2}, ValueError, "max_seqlen_q must be at least the longest sequence, 3"),
        ({"max_seqlen_k": 3.0}, TypeError, "max_seqlen_k must be an integer"),
    ],
)
def test_bad_packed_input_is_named(change, error, message):
    lengths = dict(zip(LENGTHS.split(), [int32(0, 2, 5), int32(0, 2, 5), 3, 3], strict=True))
    with pytest.raises(error, match=message):
        flash_attn_varlen_func(**{"q": X[0], "k": X[0], "v": X[0], **lengths, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X.half()}, TypeError, "k_cache is torch.float32 but q is torch.float16"),
        ({"v": None}, ValueError, "to append, pass all of k, v and cache_seqlens"),
        ({"v": X[..., :8]}, ValueError, "v must have the cache's"),
        ({"cache_seqlens": 5}, ValueError, "cache_seqlens is 5 and 5 are appended: the cache holds 9"),
        ({"cache_seqlens": int32(0, 5)}, ValueError, "cache_seqlens must hold values from 0 to 4"),
        ({"cache_seqlens": int32(0)}, ValueError, "cache_seqlens must have q's batch size"),
        ({"block_table": int32(0, 1)}, ValueError, r"block_table must be \(sequences, pages\)"),
        ({"rotary_cos": torch.ones(9, 4)}, ValueError, "to rotate, pass all of"),
        ({"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}, ValueError, "extend it to 5"),
        ({"num_splits": -1}, ValueError, "num_splits must be from 0"),
    ],
)
def test_bad_cache_input_is_named_and_nothing_is_written(change, error, message):
    cache = torch.zeros(2, 9, 4, 32)
    arguments = {"q": X, "k_cache": cache, "v_cache": cache, "k": X, "v": X, "cache_seqlens": 0}
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**arguments | change)
    assert not cache.any()


@quick
def test_bad_stacked_input_is_named():
    with pytest.raises(ValueError, match=r"qkv must be \(batch, seq, 3, heads, dim\)"):
        attention.flash_attn_qkvpacked_func(X)
    with pytest.raises(ValueError, match=r"lses must stack to \(2, 2, 4, 5\)"):
        merge_attention_states([X, X], [X[..., 0], X[..., 0]])


def test_a_new_length_window_or_scale_compiles_nothing(backend):
    x = backend.randn(2, 150, 2, 64)
    flash_attn_func(x, x, x)
    loaded = binding.load.cache_info().misses
    flash_attn_func(
        x[:1, :7], x[:1, :99, :1], x[:1, :99, :1], softmax_scale=2, causal=True, window_size=(3, 0)
    )
    assert binding.load.cache_info().misses == loaded


def test_memory_is_linear_in_length_and_a_mask_is_not_expanded():
    code = """
import resource, torch
from attention import flash_attn_func
def train(length):
    x, bias = torch.randn(1, length, 1, 16, requires_grad=True), torch.randn(length, requires_grad=True)
    flash_attn_func(x, x, x, attn_mask=bias).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = train(99)
print(train(16384) - before)
"""
    forked("-c", code.replace("16384", "99"))  # compiling would raise the peak that is compared with
    kib = int(python("-c", code).stdout)
    assert kib < 32 * 1024  # the scores would take 1 GiB
