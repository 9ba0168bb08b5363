"""Arguments that PyTorch's own functions take, or survive."""

import numpy as np
import pytest
import torch

import fused_softmax
from attention import flash_attn_func, flash_attn_with_kvcache, scaled_dot_product_attention
from tests.transforms.functions import FUNCTIONS

X, TARGET = torch.linspace(-3, 3, 128).view(2, 4, 2, 8).sin(), torch.arange(32).view(2, 2, 8) % 4
CALLS = [
    lambda n, x: fused_softmax.softmax(X, n(1), scale=x(0.5)),
    lambda n, x: fused_softmax.reduce(X, "var", n(1), correction=n(0)),
    lambda n, x: fused_softmax.scan(X, "sum", n(-1)),
    lambda n, x: fused_softmax.cross_entropy(X, TARGET, ignore_index=n(0), label_smoothing=x(0.25)),
    lambda n, x: scaled_dot_product_attention(X, X, X, dropout_p=x(0.0), scale=x(0.5)),
    lambda n, x: flash_attn_func(X, X, X, softcap=x(2.0), window_size=(n(1), n(-1))),
    lambda n, x: flash_attn_with_kvcache(
        X, X, X, cache_seqlens=np.int64(3), num_splits=n(2), softmax_scale=n(2)
    ),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "kinds", [(np.int64, np.float32), (np.int8, np.float64), (torch.tensor, torch.tensor)]
)
def test_numbers_may_be_numpys_or_scalar_tensors(call, kinds):
    assert torch.equal(call(*kinds), call(int, float))


def test_a_scalar_tensor_is_read_every_time_and_gets_no_gradient():
    scale = torch.tensor(0.5)
    for _ in range(2):
        assert torch.equal(
            fused_softmax.softmax(X, scale=scale.mul_(2)), fused_softmax.softmax(X, scale=scale.item())
        )
    with pytest.raises(TypeError, match="scale gets no gradient"):
        fused_softmax.softmax(X, scale=scale.requires_grad_())


@pytest.mark.parametrize("name", ["softmax", "var", "cumsum", "flash", "sdpa", "merge"])
def test_a_tensor_whose_storage_was_freed_is_an_error(name):
    function = FUNCTIONS[name]
    for number in range(len(function.arguments())):
        arguments = [torch.stack([x, x])[1] for x in function.arguments()]
        function.ours(*arguments)
        arguments[number].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="storage"):
            function.ours(*arguments)


def test_so_is_one_that_is_freed_before_the_backward():
    q, k, v = FUNCTIONS["flash"].arguments()
    out = flash_attn_func(q.requires_grad_(), k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="k has elements, but its storage was freed"):
        out.sum().backward()


@pytest.mark.parametrize("call", [CALLS[0], CALLS[5]])
def test_numpys_numbers_in_a_compiled_function(call):
    torch.compiler.reset()
    assert torch.equal(torch.compile(call, backend="aot_eager")(np.int64, np.float32), call(int, float))
