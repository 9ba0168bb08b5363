"""Losses whose classes are sharded over Gloo processes, against one process."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fused_softmax import cross_entropy, linear_cross_entropy, reference
from tests.fused_softmax.rows.problems import results_of
from tests.support import INF, NAN, Backend, assert_as_promised, exhaustive, in_a_group

EVERY_OPTION = dict(scale=1.5, softcap=4.0, z_loss=0.01, label_smoothing=0.1)


def problem(counts, dtype=torch.float32):
    torch.manual_seed(0)
    rank, target = dist.get_rank(), torch.randint(sum(counts), (40,))
    target[1::4], target[0], target[2] = -100, counts[0] % sum(counts), (counts[0] - 1) % sum(counts)
    own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    return (3 * torch.randn(40, sum(counts))).to(dtype), target, own


def compare(ours, formula, tensors, places):
    """`places` says where each tensor has this process's classes."""
    actual = results_of(ours, [x[at] for x, at in zip(tensors, places, strict=True)])
    exact, plain = (results_of(formula, tensors, dtype) for dtype in (torch.float64, None))
    assert_as_promised(actual[0][0], exact[0][0], plain[0][0])
    for mine, whole, rounded, at in zip(actual[1], exact[1], plain[1], places, strict=True):
        filled = whole.clone()
        filled[at] = mine.double()
        assert_as_promised(filled, whole, rounded, 3)


def check(logits, target, own, weight=None, wrap=lambda f: f, **options):
    def ours(x):
        return cross_entropy(
            x, target, None if weight is None else weight[own], group=dist.group.WORLD, **options
        )

    def formula(x):
        return reference.cross_entropy(x, target, None if weight is None else weight.to(x.dtype), **options)

    compare(wrap(ours), formula, [logits], [(slice(None), own)])


def results(rank, ranks):
    for counts in ([300] * ranks, [701, 130, 0][:ranks], [200, 0, 0][:ranks]):
        logits, target, own = problem(counts)
        for reduction in ("mean", "sum", "none"):
            check(logits, target, own, reduction=reduction)
            check(logits, target, own, torch.rand(sum(counts)) + 0.1, reduction=reduction, **EVERY_OPTION)


def large_and_masked_logits(rank, ranks):
    logits, target, own = problem([300] * ranks)
    check(logits - 1e6, target, own)
    logits[:, 300:] = -INF
    check(logits - 200, target.clamp(max=299), own)


def only_statistics_travel(rank, ranks):
    logits, target, own = problem([3000] * ranks)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        check(logits, target, own)
    assert [call.args[1].numel() for call in gather.call_args_list] == [2, 7 * len(target)]


def from_hidden_states(rank, ranks, dtype=torch.float32):
    logits, target, own = problem([701, 130, 0][:ranks])
    tensors = [torch.randn(shape).to(dtype) for shape in ((40, 16), (logits.shape[1], 16), logits.shape[1:])]

    def ours(x, w, b):
        return linear_cross_entropy(x, w, target, linear_bias=b, group=dist.group.WORLD, label_smoothing=0.1)

    def formula(x, w, b):
        return F.cross_entropy(F.linear(x, w, b), target, label_smoothing=0.1)

    compare(ours, formula, tensors, [slice(None), own, own])


def predictions(rank, ranks):
    for counts in ([300] * ranks, [0, 200, 130][:ranks]):
        logits, target, own = problem(counts)
        logits = logits.round().clamp(max=6)  # so that the processes tie
        logits[0] = -INF
        logits[2, -2:] = NAN
        logits[3, ::150] = NAN
        for scale in (1, -2):
            options = dict(group=dist.group.WORLD, scale=scale, return_predictions=True)
            _, predicted = cross_entropy(logits[:, own], target, **options)
            assert torch.equal(predicted, (logits * scale).argmax(1).masked_fill(target == -100, -1))
    x, w = torch.randn(40, 16).round(), torch.randn(sum(counts), 16).round()
    loss, predicted = linear_cross_entropy(x, w[own], target, group=dist.group.WORLD, return_predictions=True)
    assert torch.equal(predicted, (x @ w.T).argmax(1).masked_fill(target == -100, -1))
    torch.testing.assert_close(loss, F.cross_entropy(x @ w.T, target))


def refusals(rank, ranks):
    logits, target, own = problem([300] * ranks)
    x = logits[:, own].requires_grad_()
    loss = partial(cross_entropy, target=target, group=dist.group.WORLD)
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    for derivative in (gradient.sum().backward, partial(torch.func.jvp, loss, (x,), (x,))):
        with pytest.raises(NotImplementedError, match="with group, a loss has no second derivative"):
            derivative()
    with pytest.raises(IndexError, match=f"use classes from 0 to {300 * ranks - 1}"):
        cross_entropy(logits[:, own], target.fill_(300 * ranks), group=dist.group.WORLD)
    with pytest.raises(ValueError, match="give each all rows"):
        cross_entropy(logits[rank:, own], target[rank:], group=dist.group.WORLD)


def compiled(rank, ranks):
    check(*problem([701, 130]), wrap=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


def in_half_precision_and_on_a_gpu(rank, ranks):
    from_hidden_states(rank, ranks, torch.bfloat16)
    with Backend("sm_80").active():
        check(*problem([701, 130], torch.bfloat16), **EVERY_OPTION)
        from_hidden_states(rank, ranks, torch.bfloat16)
        predictions(rank, ranks)


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        pytest.param(
            2,
            [results, large_and_masked_logits, only_statistics_travel, predictions, refusals, compiled],
            id="2",
        ),
        pytest.param(3, [results, from_hidden_states, predictions], id="3", marks=exhaustive),
        pytest.param(2, [in_half_precision_and_on_a_gpu], id="sm_80", marks=exhaustive),
    ],
)
def test_ranks(ranks, jobs, tmp_path):
    in_a_group(ranks, jobs, tmp_path)
