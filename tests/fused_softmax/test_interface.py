"""Errors, plans, and life inside PyTorch."""

import pytest
import torch

from fused_softmax import emulate, log_softmax, ops, plan, softmax

X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax([1.0]), TypeError, "x must be a torch.Tensor"),
        (lambda: softmax(X.long()), TypeError, "x is torch.int64: use one of"),
        (lambda: softmax(X.to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: softmax(X, dtype=torch.int32), TypeError, "dtype is torch.int32"),
        (lambda: softmax(X, 2), IndexError, "dim must be from -2 to 1"),
        (lambda: softmax(X, None), TypeError, "dim must be an integer"),
        (lambda: plan("median", (2, 3)), ValueError, "op must be one of"),
        (lambda: plan("softmax", (2, -3)), ValueError, "shape must be"),
        (lambda: plan("softmax", (2, 3), device="mps"), ValueError, "device mps is not supported"),
        (lambda: plan("softmax", (2, 3), layout="diagonal"), ValueError, "layout must be one of"),
        (lambda: plan("softmax", (2, 3), layout="contiguous"), ValueError, "layout applies to GPU kernels"),
        (lambda: plan("softmax", (2, 4)).run(X), ValueError, "make a new plan"),
        (
            lambda: plan("softmax", (2, 3)).run(X.clone().requires_grad_()),
            ValueError,
            "x requires a gradient",
        ),
        (lambda: emulate("sm_70").__enter__(), ValueError, "arch must be one of"),
        (lambda: emulate("sm_80", schedule="up").__enter__(), ValueError, "schedule must be one of"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_rows_that_fit_on_chip_get_a_tile_as_wide():
    with emulate("sm_80"):
        for width in (1, 9, 1000, 1025, 32768):
            assert width <= plan("softmax", (4, width)).tile[1] <= max(4 * width, 8)


def test_opcheck():
    torch.library.opcheck(
        ops.softmax.overload, (torch.randn(4, 5, 6).transpose(0, 1), 1, torch.float32, True)
    )


def test_compiles_to_one_graph_for_all_sizes():
    def function(x):
        return softmax(x * 2) + log_softmax(x, 0)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(4, 9), (7, 130)]:
            x = torch.randn(shape)
            assert torch.equal(compiled(x), function(x))


def test_autocast_gives_pytorchs_dtype():
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        x = torch.randn(3, 8, device=device, dtype=torch.bfloat16)
        with torch.autocast(device, torch.bfloat16):
            assert softmax(x).dtype == torch.softmax(x, -1).dtype
