"""FlashAttention 4's Hopper kernels and quack's softmax, as their packages have them."""

from functools import partial
from importlib import import_module
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from attention import reference
from tests.foreign.cute_launch import compiling_for
from tests.support import NAN, assert_accurate


def _on_cpu_tensors(function, *arguments, **options):
    """Fake CUDA tensors make FlashAttention 4 compile for a GPU. The real call finds that kernel cached."""
    with FakeTensorMode():
        fakes = tree_map_only(torch.Tensor, partial(_like, device="cuda"), arguments)
        function(*fakes, **options)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        return function(*arguments, **options)


def _like(tensor, device):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


def _problem(dtype, dim, kv_heads):
    q, dout = torch.randn(2, 2, 200, 2, dim, dtype=dtype)
    k, v = torch.randn(2, 2, 333, kv_heads, dim, dtype=dtype)
    return q, k, v, dout


def forward(machine, dtype, dim, kv_heads, **options):
    q, k, v, _ = _problem(dtype, dim, kv_heads)
    with compiling_for(machine):
        from flash_attn.cute.interface import _flash_attn_fwd

        out, lse = _on_cpu_tensors(_flash_attn_fwd, q, k, v, return_lse=True, **options)[:2]
    exact, plain = (reference.attention(q, k, v, dtype=to, **options) for to in (torch.float64, dtype))
    assert_accurate(out, exact[0], plain[0])
    assert_accurate(lse, exact[1], plain[1], what="the LSE")


def backward(machine, dtype, dim, kv_heads, **options):
    q, k, v, dout = _problem(dtype, dim, kv_heads)

    def gradients(to):
        leaves = [x.to(to, copy=True).requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(reference.attention(*leaves, dtype=to, **options)[0], leaves, dout.to(to))

    out, lse = reference.attention(q, k, v, **options)
    saved = out.to(dtype).contiguous(), dout, lse.float()
    # The main kernel loads q and k while the preprocess may still run, which writes neither.
    with compiling_for(machine, settled=(q, k)):
        from flash_attn.cute.interface import _flash_attn_bwd

        ours = _on_cpu_tensors(_flash_attn_bwd, q, k, v, *saved, **options)[:3]
    for name, *sides in zip("qkv", ours, gradients(torch.float64), gradients(dtype), strict=True):
        assert_accurate(*sides, factor=3, what=f"the gradient of {name}")


def softmax(machine, is_online):
    """A cluster shares each row, and its blocks send each other their maxima and sums by `st.async`."""
    x = 4 * torch.randn(3, 2**16, dtype=torch.bfloat16)
    out = torch.full_like(x, NAN)
    with compiling_for(machine):
        import cutlass

        quack = import_module("quack.softmax")  # the package has a function of the same name
        with mock.patch.object(quack, "Softmax", partial(quack.Softmax, online_softmax=is_online)) as kernel:
            kernel.func.compile(cutlass.BFloat16, cutlass.BFloat16, x.shape[1])(x, out)
    assert any(form.startswith("st.async") for form in machine.forms)
    assert_accurate(out, x.double().softmax(-1), x.softmax(-1))


CASES = {
    "quack-softmax": partial(softmax, is_online=False),
    "quack-online-softmax": partial(softmax, is_online=True),
    "flash4-forward": partial(forward, dtype=torch.bfloat16, dim=128, kv_heads=2, causal=True),
    "flash4-forward-gqa-softcap": partial(forward, dtype=torch.float16, dim=96, kv_heads=1, softcap=5.0),
    "flash4-backward": partial(backward, dtype=torch.bfloat16, dim=128, kv_heads=2, causal=True),
    "flash4-backward-gqa": partial(backward, dtype=torch.float16, dim=64, kv_heads=1),
}
