"""The branches that only CUDA tensors take. A host sync is an error in each."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import attention
import fused_softmax as fs
from fused_softmax.runtime.launching import pages
from fused_softmax.tools import info
from fused_softmax.tools.timing import median_seconds
from tests.support import assert_accurate, exhaustive, exhaustive_except, no_host_sync
from tests.transforms import functions
from tests.transforms.functions import FUNCTIONS, assert_agree, with_gradients


def test_a_sync_is_an_error():
    x = torch.ones(3, device="cuda")
    for wait in (x.tolist, x.sum().item, x.nonzero, lambda: x[x > 0], lambda: x.new_tensor([1.0])):
        with no_host_sync(), pytest.raises(RuntimeError, match="synchronizing"):
            wait()


def test_sampling_needs_no_sync_and_each_replay_of_a_graph_draws_anew():
    logits = torch.randn(40, 90).cuda()
    graph = torch.cuda.CUDAGraph()
    with no_host_sync():
        fs.sample(logits, top_k=5)
    with torch.cuda.graph(graph):
        tokens = fs.sample(logits, top_k=5)
    logits.neg_()
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append(tokens.cpu())
        assert (logits.cpu().topk(5).indices == replays[-1][:, None]).any(-1).all()
    assert not torch.equal(*replays)


def on_gpu(name):
    """Our function, with whatever tensors it holds on the GPU."""
    if name == "flex":
        return partial(functions.flex, block_mask=functions.BLOCK_MASK.to("cuda"))
    if name.endswith("layer"):
        return functions.layer(copy.deepcopy(functions.OUR_LAYER).cuda(), is_causal=name == "causal layer")
    return FUNCTIONS[name].ours


@pytest.mark.parametrize("name", FUNCTIONS)
@exhaustive_except(name=["softmax", "cross_entropy mean", "linear_cross_entropy mean", "varlen", "kvcache"])
def test_a_first_call_needs_no_sync_and_a_graph_replays_it_on_new_values(name):
    function, graph = FUNCTIONS[name], torch.cuda.CUDAGraph()
    first, second = function.arguments(), function.arguments()
    arguments = [x.cuda() for x in first]
    call = partial(with_gradients, on_gpu(name), arguments, function.has_gradient)

    def check(results, values):
        assert_agree(
            [x.cpu() for x in results], with_gradients(function.theirs, values, function.has_gradient)
        )

    with no_host_sync():
        results = call()
    check(results, first)

    with torch.cuda.graph(graph):
        results = call()
    for argument, values in zip(arguments, second, strict=True):
        argument.copy_(values)
    graph.replay()
    check(results, second)


def test_a_decode_step_is_replayed_as_its_caches_grow():
    q, k, v = torch.randn(3, 2, 1, 2, 64, device="cuda").bfloat16()
    k_cache, v_cache = torch.randn(2, 2, 700, 2, 64, device="cuda").bfloat16()
    lengths, graph = torch.tensor([1, 2], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    step = partial(attention.flash_attn_with_kvcache, q, k_cache, v_cache, k, v, cache_seqlens=lengths)
    step()
    with torch.cuda.graph(graph):
        out = step()
    for cached in ([0, 699], [300, 64]):
        lengths.copy_(torch.tensor(cached))
        graph.replay()
        for at, count in enumerate(cached):
            assert torch.equal(k_cache[at, count], k[at, 0])
            seen = [x[at : at + 1, : count + 1].cpu() for x in (q, k_cache, v_cache)]
            assert_accurate(
                out[at : at + 1], functions.formula(*(x.double() for x in seen)), functions.formula(*seen)
            )


@exhaustive
def test_each_replay_drops_other_weights():
    q, graph = torch.randn(1, 70, 2, 64, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    attend = partial(attention.flash_attn_func, q, q, q, dropout_p=0.5)
    with no_host_sync():
        attend()
    with torch.cuda.graph(graph):
        out = attend()
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(out, first)


def classes_of(x):
    return torch.arange(len(x), device=x.device)


def as_heads(function):
    """Attention on at least float32, which autocast must narrow."""
    return lambda x: function(*[x.to(torch.promote_types(x.dtype, torch.float32)).view(1, 2, -1, 64)] * 3)


UNDER_AUTOCAST = {  # ours, and PyTorch's
    "softmax": (fs.softmax, partial(torch.softmax, dim=-1)),
    "log_softmax": (fs.log_softmax, partial(torch.log_softmax, dim=-1)),
    "logsumexp": (fs.logsumexp, partial(torch.logsumexp, dim=-1)),
    **{
        op: (partial(fs.reduce, op=op), partial(getattr(torch, op), dim=-1))
        for op in ("sum", "prod", "mean", "var")
    },
    "norm2": (partial(fs.reduce, op="norm2"), partial(torch.ops.aten.norm.ScalarOpt_dim, p=2, dim=[-1])),
    "cumsum": (partial(fs.scan, op="sum"), partial(torch.cumsum, dim=-1)),
    "cumprod": (partial(fs.scan, op="prod"), partial(torch.cumprod, dim=-1)),
    "cross_entropy": (
        lambda x: fs.cross_entropy(x, classes_of(x)),
        lambda x: F.cross_entropy(x, classes_of(x)),
    ),
    "linear_cross_entropy": (
        lambda x: fs.linear_cross_entropy(x, x / 64, classes_of(x)),
        lambda x: F.cross_entropy(F.linear(x, x / 64), classes_of(x)),
    ),
    "attention": (as_heads(attention.scaled_dot_product_attention), as_heads(F.scaled_dot_product_attention)),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@exhaustive_except(name=["softmax", "cross_entropy", "linear_cross_entropy", "attention"])
def test_cudas_autocast_gives_pytorchs_dtype(name):
    ours, theirs = UNDER_AUTOCAST[name]
    x = (1 + torch.randn(8, 64, device="cuda") / 4).bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        with no_host_sync():
            actual = ours(x)
        plain = theirs(x)
    assert actual.dtype == plain.dtype
    assert_accurate(actual, theirs(x.double()), plain)


def test_the_cpus_autocast_leaves_cuda_tensors_alone():
    x = torch.randn(8, 64, device="cuda").bfloat16()
    with torch.autocast("cpu"), no_host_sync():
        assert fs.cross_entropy(x, classes_of(x)).dtype == torch.bfloat16


@pytest.fixture
def group():
    """A process group of this process alone, which takes CUDA tensors."""
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
@exhaustive
def test_sharded_classes_need_no_sync(name, group):
    x, weight = torch.randn(2, 9, 9)
    target = torch.arange(9, device="cuda")

    def ours(x, weight):
        if name == "cross_entropy":
            return fs.cross_entropy(x @ weight.T, target, group=group)
        return fs.linear_cross_entropy(x, weight, target, group=group)

    arguments = x.cuda(), weight.cuda()
    with no_host_sync():
        results = with_gradients(ours, arguments)
    expected = with_gradients(lambda x, weight: F.cross_entropy(x @ weight.T, target.cpu()), (x, weight))
    assert_agree([each.cpu() for each in results], expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_patched_pytorch_reaches_our_kernels(mode, launched):
    x = torch.randn(2, 4, 5, 7, device="cuda")
    with attention.patch_pytorch(), mode(), no_host_sync():
        actual = x.clone().softmax(2)
    assert len(launched) == 1
    assert_agree(actual, x.softmax(2))


def test_a_large_result_asks_for_no_huge_pages(monkeypatch):
    monkeypatch.setattr(pages, "_madvise", lambda *_: pytest.fail("the host cannot advise on device memory"))
    with no_host_sync():
        assert pages.allocator([2**25], torch.uint8)(torch.empty(0, device="cuda")).is_cuda


def test_calls_are_timed_by_events_on_their_own_device():
    device, seen = torch.device("cuda", torch.cuda.device_count() - 1), []
    (seconds,) = median_seconds([lambda: seen.append(torch.cuda.current_device())], device, rounds=1)
    assert seconds >= 0 and seen[1:] == [device.index] * 3


def test_info_names_each_gpu():
    lines = list(info.report())
    assert not any("unusable" in line for line in lines)
    assert sum(line.startswith("GPU") for line in lines) == torch.cuda.device_count()
