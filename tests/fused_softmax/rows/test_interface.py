"""Errors, and life inside PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fused_softmax import cross_entropy, emulate, log_softmax, logsumexp, plan, reduce, scan, softmax
from fused_softmax.reference import PYTORCH
from fused_softmax.rows import ops
from tests.fused_softmax.rows.problems import ours
from tests.support import exhaustive_except, opcheck, quick

X, TARGET = torch.ones(2, 3), torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax([1.0]), TypeError, "x must be a torch.Tensor"),
        (lambda: softmax(X.long()), TypeError, "x is torch.int64: use one of"),
        (lambda: softmax(X.to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: softmax(X, dtype=torch.int32), TypeError, "dtype is torch.int32"),
        (lambda: softmax(X, 2), IndexError, "dim must be from -2 to 1"),
        (lambda: softmax(X, None), TypeError, "dim must be an integer"),
        (lambda: softmax(X, scale=X), TypeError, "scale must be a number"),
        (lambda: softmax(X, mask=X), TypeError, "mask is torch.float32: use torch.bool"),
        (lambda: softmax(X, mask=X.T > 0), ValueError, r"mask is \(3, 2\): give it a shape that broadcasts"),
        (lambda: softmax(X, bias=X[None]), ValueError, r"bias is \(1, 2, 3\)"),
        (lambda: softmax(X, bias=X > 0), TypeError, "bias is torch.bool"),
        (lambda: softmax(X, bias=X.to("meta")), ValueError, "bias is on meta: move it to cpu"),
        (lambda: softmax(X[0], causal=True), ValueError, "causal masks the last two dimensions"),
        (lambda: softmax(X, causal="no"), TypeError, "causal must be True or False"),
        (lambda: reduce(X, "median"), ValueError, "op must be one of sum, mean"),
        (lambda: reduce(X, ["sum"]), ValueError, "op must be one of sum, mean"),
        (lambda: reduce(X.long(), "sum"), TypeError, "x is torch.int64"),
        (lambda: reduce(X, "sum", [0, 1]), TypeError, "dim must be an integer"),
        (lambda: reduce(X, "sum", correction=0), ValueError, "correction applies to var and std"),
        (lambda: scan(X, "max"), ValueError, "op must be one of sum, prod"),
        (lambda: cross_entropy(X[0, 0], TARGET), ValueError, "logits is a scalar"),
        (lambda: cross_entropy(X, X[:, 0]), ValueError, "target is torch.float32, so it holds probabilities"),
        (lambda: cross_entropy(X, TARGET.bool()), TypeError, "target is torch.bool: pass class indices"),
        (lambda: cross_entropy(X, TARGET[:1]), ValueError, r"target is \(1,\), but logits of \(2, 3\) need"),
        (lambda: cross_entropy(X, TARGET, X), ValueError, "one value for each of the 3 classes"),
        (lambda: cross_entropy(X, TARGET, torch.ones(3, requires_grad=True)), ValueError, "weight.detach"),
        (lambda: cross_entropy(X, TARGET, reduction="max"), ValueError, "reduction must be one of"),
        (lambda: cross_entropy(X, TARGET, label_smoothing=2), ValueError, "label_smoothing must be from 0"),
        (lambda: cross_entropy(X, TARGET, ignore_index=None), TypeError, "ignore_index must be an integer"),
        (lambda: cross_entropy(X[:, :0], TARGET), IndexError, "target has 0"),
        (lambda: plan("median", (2, 3)), ValueError, "op must be one of"),
        (lambda: plan("softmax", (2, -3)), ValueError, "shape must be"),
        (lambda: plan("softmax", (2, 3), device="mps"), ValueError, "device mps is not supported"),
        (
            lambda: plan("cross_entropy", (2, 3)).run(X),
            TypeError,
            "target goes with a plan for cross_entropy",
        ),
        (lambda: emulate("sm_70").__enter__(), ValueError, "arch sm_70 is too old"),
        (lambda: emulate("sm_80", schedule="up").__enter__(), ValueError, "schedule must be one of"),
    ],
)
@quick
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@quick
def test_rows_that_fit_on_chip_get_a_tile_as_wide():
    with emulate("sm_80"):
        for width in (1, 9, 1000, 1025, 32768):
            assert width <= plan("softmax", (4, width)).tile[1] <= max(4 * width, 8)


def test_opcheck():
    x, bias = torch.randn(4, 5, 6).transpose(0, 1).requires_grad_(), torch.randn(6, requires_grad=True)
    plain, rows = x.detach(), dict(dim=1, dtype=torch.float32)
    loss = dict(target=torch.randint(4, (5, 6)), weight=None, ignore_index=-100, smoothing=0.0, **rows)
    loss |= dict(classes=None, scale=1.0, softcap=0.0)
    opcheck(ops.softmax, x=x, op="log_softmax", mask=None, bias=None, scale=1.0, causal=False, **rows)
    opcheck(
        ops.softmax, x=x, op="softmax", mask=plain > 0, bias=bias, scale=0.5, causal=True, **rows | {"dim": 2}
    )
    opcheck(ops.softmax_backward, x=plain, op="softmax_backward", grad=plain, scale=1.0, **rows)
    opcheck(ops.logsumexp_backward, x=plain, op="softmax", factor=plain[:, :1], **rows)
    opcheck(ops.reduce, x=x, op="var", keepdim=False, correction=1.0, **rows)
    opcheck(ops.reduce, x=plain, op="argmax", keepdim=True, correction=1.0, dim=0, dtype=torch.int64)
    opcheck(ops.scan, x=x, op="cumsum", **rows)
    for reduction in ("mean", "none"):
        opcheck(
            ops.cross_entropy,
            x=x,
            reduction=reduction,
            z_loss=0.0,
            group="",
            predicts=reduction == "none",
            **loss,
        )
    saved = dict(x=plain, factor=plain[:, 0], totals=torch.randn(4, 5, 6))
    opcheck(ops.cross_entropy_backward, op="cross_entropy_backward", z_loss=0.0, **saved, **loss)


def everything(x, target):
    scores = softmax(x * 2, mask=x > -1, scale=0.5, causal=True) + log_softmax(x, 0) + scan(x, "sum")
    return cross_entropy(scores, target) + (logsumexp(x) + reduce(x, "std") + reduce(x, "prod")).sum()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@exhaustive_except(compiler="aot_eager")
def test_compiles_to_one_graph_for_all_sizes(compiler):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(4, 9), (7, 130)]:
            x, target = torch.randn(shape, requires_grad=True), torch.randint(9, shape[:1])
            losses = compiled(x, target), everything(x, target)
            torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, x)) for loss in losses])


def test_whatever_watches_the_dispatcher_sees_the_call():
    def function(x):
        return reduce(softmax(x * x), "max")

    x, other = torch.randn(2, 4, 9)
    assert torch.equal(make_fx(function)(x)(other), function(other))
    assert torch.equal(torch.vmap(function)(other), function(other))
    assert function(x.to("meta")).shape == (4,)
    assert reduce(torch._neg_view(x), "max").equal(-reduce(x, "min"))
    with torch.profiler.profile() as profile:
        function(x)
    assert {"fused_softmax::softmax", "fused_softmax::reduce"} <= {event.name for event in profile.events()}
    with torch.inference_mode():
        assert torch.equal(function(x.clone()), function(x))


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_autocast_gives_pytorchs_dtype(device):
    x, target = torch.randn(2, 100, device=device, dtype=torch.bfloat16), TARGET.to(device)
    with torch.autocast(device, torch.bfloat16):
        for op, function in PYTORCH.items():
            assert ours(op, x).dtype == function(x, -1).dtype, op
        torch.testing.assert_close(cross_entropy(x, target), F.cross_entropy(x, target))
