"""DTensors, over gloo processes on loopback."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import attention
import fused_softmax
from fused_softmax.reference import relative_error
from tests.support import exhaustive_except, in_a_group
from tests.transforms.functions import FUNCTIONS, Function, assert_agree, formula, with_gradients

# These build plain tensors of their own, which PyTorch's operations do not mix with DTensors.
SHARDED = {name: f for name, f in FUNCTIONS.items() if not name.endswith(("layer", "mean", "sum", "none"))}
SHARDED["cumsum"] = FUNCTIONS["cumsum"]
del SHARDED["fuse_rows"]  # it takes no DTensors
SHARDED["kvcache"] = Function(attention.flash_attn_with_kvcache, formula, "bqhd bkgd bkgd", False)


def placed(x, word, letters, mesh):
    """Each of the mesh's dimensions shards one of `letters`. Key heads go with query heads."""
    word = word.replace("g", "h")
    placements = [Shard(word.index(letter)) if letter in word else Replicate() for letter in letters]
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def check(function, letters, mesh, communicates=False, **sizes):
    torch.manual_seed(0)
    arguments, words = function.arguments(**sizes), function.shapes.split()
    leaves = [placed(x, word, letters, mesh) for x, word in zip(arguments, words, strict=True)]
    leaves = [x.requires_grad_(function.has_gradient) for x in leaves]
    with CommDebugMode() as communication:
        out = function.ours(*leaves)
        grads = torch.autograd.grad(out, leaves, 1 / (1 + out * out).sqrt()) if function.has_gradient else ()
    assert communicates or communication.get_total_counts() == 0, (function, letters)
    expected = with_gradients(function.theirs, arguments, function.has_gradient)
    assert_agree(tuple(x.full_tensor() for x in (out, *grads)), expected)


def by_batch_or_head(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for name, function in SHARDED.items():
        captures = name in ("mods", "flex")  # a captured tensor is read whole
        if name != "varlen":
            check(function, "b", mesh, b=3)
        check(function, "h", mesh, captures)
    check(SHARDED["flash"], "h", mesh, h=3, g=3)


def other_placements_are_gathered(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for name in ("softmax with options", "logsumexp", "flash"):
        check(SHARDED[name], "k", mesh, communicates=True)
    check(SHARDED["flash"], "h", mesh, communicates=True, h=6, g=3)


def losses_dropout_and_appends(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    x, target = torch.randn(5, 7), torch.tensor([1, -100, 3, 6, 0])
    for reduction in ("none", "sum", "mean"):
        logits, labels = placed(x, "bk", "b", mesh).requires_grad_(), placed(target, "b", "b", mesh)
        with CommDebugMode() as communication:
            loss = fused_softmax.cross_entropy(logits, labels, reduction=reduction)
        assert reduction == "mean" or communication.get_total_counts() == 0
        loss.full_tensor().asinh().sum().backward()
        expected = with_gradients(
            lambda x, r=reduction: torch.nn.functional.cross_entropy(x, target, reduction=r), [x]
        )
        assert_agree((loss.full_tensor(), logits.grad.full_tensor()), expected)

    check(FUNCTIONS["kl_divergence from given logits, mean"], "b", mesh, communicates=True, b=3)

    q, cache = torch.randn(2, 3, 4, 8), torch.zeros(2, 3, 4, 8)
    for letter in "bh":
        results = []
        for x in (q, placed(q, "bqhd", letter, mesh)):
            torch.manual_seed(1)
            results.append(attention.flash_attn_func(x, x, x, 0.5))
        assert torch.equal(results[0], results[1].full_tensor())
        k, v = (placed(cache.clone(), "bkhd", letter, mesh) for _ in range(2))
        attention.flash_attn_with_kvcache(x, k, v, x, x, cache_seqlens=0)
        assert torch.equal(k.full_tensor(), q)
    with pytest.raises(ValueError, match="k is written in place"):
        attention.flash_attn_with_kvcache(x, placed(cache, "bkhd", "k", mesh), v, x, x, cache_seqlens=0)
    with pytest.raises(NotImplementedError, match="takes no DTensor"):
        attention.ring_attention(x, x, x, group=dist.group.WORLD)


def higher_derivatives(rank, ranks):
    """The gradients of a sum arrive replicated, so each backward pass must redistribute them."""
    mesh = init_device_mesh("cpu", (ranks,))

    def derivatives(f, leaves, order):
        value = f(*leaves).sum()
        for _ in range(order):
            grads = torch.autograd.grad(value * value, leaves, create_graph=True)
            value = sum((each * x).mean() for each, x in zip(grads, leaves, strict=True))
        return grads

    for name, order in [("logsumexp", 3), ("kl_divergence from given logits, mean", 2), ("sink", 2)]:
        torch.manual_seed(0)
        function = FUNCTIONS[name]
        arguments = function.arguments(b=4)
        leaves = [
            placed(x, word, "b", mesh) for x, word in zip(arguments, function.shapes.split(), strict=True)
        ]
        actual = derivatives(function.ours, [x.requires_grad_() for x in leaves], order)
        expected = derivatives(function.theirs, [x.requires_grad_() for x in arguments], order)
        for each, exact in zip(actual, expected, strict=True):
            assert relative_error(each.full_tensor(), exact) < 1e-5, name


def compiled(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for name in ("sdpa", "softmax"):
        function = SHARDED[name]
        leaves = [
            placed(x, w, "h", mesh)
            for x, w in zip(function.arguments(), function.shapes.split(), strict=True)
        ]
        graph = torch.compile(function.ours, fullgraph=True, backend="aot_eager")
        assert torch.equal(graph(*leaves).to_local(), function.ours(*leaves).to_local())


def by_both(rank, ranks):
    mesh = init_device_mesh("cpu", (2, 2))
    for name in ("softmax with options", "sdpa", "sink", "mods"):
        check(SHARDED[name], "bh", mesh, name == "mods")
    check(SHARDED["mods"], "bb", mesh, b=5)


@pytest.mark.parametrize(
    ("ranks", "jobs"),
    [
        (
            2,
            [
                by_batch_or_head,
                other_placements_are_gathered,
                losses_dropout_and_appends,
                higher_derivatives,
                compiled,
            ],
        ),
        (4, [by_both]),
    ],
    ids=["2", "4"],
)
@exhaustive_except(ranks=2)
def test_ranks(ranks, jobs, tmp_path):
    in_a_group(ranks, jobs, tmp_path)
