"""Gloo processes on loopback, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from attention import ops, reference, ring_attention
from tests.attention.problems import inputs, random_gradients, with_gradients
from tests.support import Backend, assert_accurate, assert_values, exhaustive, in_a_group


def check(shards, backend=None, dtype=None, group=None, layout="contiguous", **options):
    """`shards` lists the tokens of each rank."""
    torch.manual_seed(0)
    total, own = sum(map(len, shards)), torch.tensor(shards[dist.get_rank(group)], dtype=torch.int64)
    q, k, v = inputs(backend or Backend("cpu"), total, total, heads=4, batch=2, dtype=dtype)
    dout, dlse = random_gradients(q, v)

    def ring(q, k, v):
        return ring_attention(q, k, v, group=group, layout=layout, return_lse=True, **options)

    actual = with_gradients(ring, [x[:, own] for x in (q, k, v)], {}, dout[:, own], dlse[..., own])
    exact, plain, single = (
        with_gradients(reference.attention, (q, k, v), options | {"dtype": each}, dout, dlse, each)
        for each in (torch.float64, q.dtype, torch.float32)
    )
    for name, result in actual.items():
        axis = 2 if name == "lse" else 1
        whole = exact[name].index_copy(axis, own, result.double())
        assert_accurate(
            whole, exact[name], (single if axis == 2 else plain)[name], 3 if name[0] == "d" else 2, name
        )


def chunks(*lengths):
    return [shard.tolist() for shard in torch.arange(sum(lengths)).split(lengths)]


def results(rank, ranks):
    even, uneven = chunks(*[110] * ranks), chunks(*[131, 7, 0, 60][:ranks])
    for shards in (even, uneven):
        for options in ({}, {"causal": True}, {"window_size": (40, 9)}, {"window_size": (0, -1)}):
            check(shards, **options)
    check(even, dtype=torch.bfloat16, causal=True)
    check(even, causal=True, softcap=3.0, softmax_scale=0.3)
    pieces = chunks(*[45] * 2 * ranks)
    check([pieces[each] + pieces[-1 - each] for each in range(ranks)], layout="zigzag", causal=True)
    for members in ([0], [*range(1, ranks)]):
        group = dist.new_group(members)
        if rank in members:
            check(even[: len(members)], group=group, causal=True)


def a_large_shared_score(rank, ranks):
    x = torch.full((1, [3, 61][rank], 1, 8), 2.0**14)
    v = torch.full_like(x, rank, requires_grad=True)
    out = ring_attention(x, x, v)
    assert_values(out, 61 / 64)
    assert_values(torch.autograd.grad(out.sum(), v)[0], 1)
    with pytest.raises(NotImplementedError, match=r"none of torch\.func"):
        torch.func.vmap(ring_attention)(x[None], x[None], x[None])


def a_second_derivative(rank, ranks):
    x = torch.randn(1, 6, 2, 8, requires_grad=True)
    loss = (ring_attention(x, x, x) + x).square().sum()  # the residual keeps the gradient differentiable
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="ring_attention has no second derivative"):
        torch.autograd.grad(gradient.sum(), x)


def on_a_gpu(rank, ranks):
    with Backend("sm_80").active() as backend:
        check(chunks(70, 90), backend, causal=True)


def work_and_memory(rank, ranks):
    """Each rank computes an equal share of the scores, and keeps no other rank's keys for backward."""
    x, saved = torch.randn(1, 64, 2, 64, requires_grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda x: x
    )
    with mock.patch.object(ops, "attention", wraps=ops.attention) as calls, hooks:
        ring_attention(x, x, x, causal=True)
    assert [call.kwargs["q"].shape[1] * call.kwargs["k"].shape[1] for call in calls.call_args_list] == [
        32 * 32
    ] * (2 * ranks + 1)
    assert sum(tensor.numel() for tensor in saved) < 4.1 * x.numel()


def refusals(rank, ranks):
    x = torch.randn(1, 5, 2 + rank, 8)
    with pytest.raises(ValueError, match="all ranks the same batch, heads"):
        ring_attention(x, x, x)
    with pytest.raises(ValueError, match="'zigzag' needs one even length"):
        ring_attention(*[x[:, :, :2]] * 3, layout="zigzag")


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        pytest.param(2, [results, refusals, a_large_shared_score, a_second_derivative], id="2"),
        pytest.param(4, [results, work_and_memory], id="4", marks=exhaustive),
        pytest.param(2, [on_a_gpu], id="sm_80", marks=exhaustive),
    ],
)
def test_ranks(ranks, jobs, tmp_path):
    in_a_group(ranks, jobs, tmp_path)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ring_attention(*[torch.ones(1, 1, 1, 8)] * 3)
