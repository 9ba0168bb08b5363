"""A row operation is what its descriptor says: nothing more is accepted, and nothing more must be listed."""

import pkgutil

import pytest
import torch

from fused_softmax import blocks
from fused_softmax.reference import PYTORCH
from fused_softmax.rows import autograd, ops, transforms
from fused_softmax.rows.api.checks import checked_call
from fused_softmax.rows.operations import losses, reductions, softmax
from fused_softmax.rows.operations.descriptors import (
    Gradient,
    Operand,
    Option,
    RowOperation,
    Span,
    X,
    by_name,
)
from fused_softmax.rows.plan.planner import run_rows
from fused_softmax.rows.plan.problem import RowCall
from fused_softmax.rows.row_op import RowOp
from tests.fused_softmax.rows import problems

LOGITS, TARGET = torch.ones(2, 3), torch.tensor([0, 2])
ROWS = dict(x=LOGITS, dim=1, dtype=torch.float32)
LOSS = dict(ROWS, target=TARGET, weight=None, classes=None, ignore_index=-100, group="", reduction="entropy")
LOSS |= dict(smoothing=0.0, scale=1.0, softcap=0.0, z_loss=0.0, predicts=False)


def run_sum(**tensors):
    return run_rows(RowCall(reductions.SUM, 1, torch.float32), tensors)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ops.reduce(op="sum", keepdim=False, correction=0.0, **ROWS),
            TypeError,
            "declare correction",
        ),
        (
            lambda: ops.cross_entropy(**LOSS | {"smoothing": 0.1}),
            TypeError,
            "entropy does not declare smooth",
        ),
        (lambda: ops.cross_entropy(**LOSS | {"weight": LOGITS[0]}), TypeError, "does not declare weight"),
        (lambda: run_sum(x=LOGITS, bias=LOGITS), TypeError, "sum does not declare bias"),
        (lambda: run_sum(x=LOGITS[:0], bias=LOGITS[:0]), TypeError, "sum does not declare bias"),
        (
            lambda: run_rows(RowCall(losses.KL_DIVERGENCE, 1, torch.float32), {"x": LOGITS}),
            TypeError,
            "teacher",
        ),
        (lambda: ops.scan(op="softmax", **ROWS), ValueError, "op must be one of cumsum, cumprod"),
    ],
)
def test_what_an_operation_does_not_declare_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_every_descriptor_names_a_kernel_function():
    assert blocks  # the kernels' modules need TileLang set up
    values = [value for module in (softmax, reductions, losses) for value in vars(module).values()]
    operations = {value for value in values if isinstance(value, RowOperation)}
    assert {softmax.SOFTMAX, losses.KL_TEACHER_BACKWARD} <= operations
    for operation in operations:
        assert callable(pkgutil.resolve_name(operation.kernel)), operation.name


def test_every_public_operation_has_a_reference_and_is_tested():
    assert set(PYTORCH) == {*softmax.SOFTMAXES, *reductions.REDUCTIONS, *reductions.SCANS}
    assert (problems.REDUCTIONS, problems.SCANS) == (list(reductions.REDUCTIONS), list(reductions.SCANS))


SHIFT = Operand("shift", Span.ELEMENT, optional=True, broadcasts=True)
GAIN = Option("gain", 1.0)


def affine_kernel(tile):
    gain = tile.scalar(GAIN)

    def value(element):
        scaled = element["x"] if gain is None else element["x"] * gain
        return scaled + element["shift"] if tile.task.has(SHIFT) else scaled

    for _ in tile.output_pass():
        tile.store(value)


def test_an_operation_that_is_described_at_run_time_is_at_home_in_pytorch():
    affine = RowOperation(
        name="affine",
        kernel="tests.fused_softmax.rows.test_descriptors:affine_kernel",
        operands=(X, SHIFT),
        options=(GAIN,),
        state_size=0,
        gradient=Gradient(lambda call, grad: grad * call.option(GAIN), needs_input=False),
    )
    op = RowOp("grown_affine", by_name(affine))
    autograd.register_formulas(op)
    transforms.register_rules(op)
    assert "Tensor? shift=None, float gain=1." in str(op.overload._schema)

    def ours(x, shift):
        _, arguments = checked_call(op, affine, x, -1, x.dtype, shift=shift, gain=3.0)
        return op(**arguments)

    x, shift = torch.randn(4, 2, 200, requires_grad=True), torch.randn(4, 200)
    torch.testing.assert_close(ours(x, shift[0]), 3 * x + shift[0])
    torch.testing.assert_close(torch.vmap(ours)(x, shift), 3 * x + shift[:, None])
    assert torch.autograd.grad(ours(x, shift[0]).sum(), x)[0].eq(3).all()
    with pytest.raises(ValueError, match=r"shift is \(4, 200\): give it a shape that broadcasts"):
        ours(x, shift)
    with pytest.raises(NotImplementedError, match="affine has no gradient for shift"):
        ours(x, shift[0].requires_grad_()).sum().backward()
