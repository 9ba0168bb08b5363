"""Where a launch goes: its device, context, stream and thread. Faults are planted, and must be caught."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from unittest import mock

import pytest
import tilelang.language as T
import torch
from cuda.bindings import driver as cuda
from torch.autograd.functional import vjp

import attention
import fused_softmax
from attention import reference
from examples import hopper_attention, tiled_attention
from fused_softmax import softmax
from fused_softmax.emulator.machine import Executable
from fused_softmax.runtime.language.tracing import program
from fused_softmax.runtime.launching import background, binding
from fused_softmax.runtime.launching.cuda import driver, loader, params
from fused_softmax.runtime.pytorch.dispatch import plans
from fused_softmax.runtime.targets import target_of
from tests.fused_softmax.emulator.test_clusters import add_one, pass_around
from tests.support import assert_accurate, exhaustive, exhaustive_except

WIDE = 300_000  # a row of bfloat16 that takes a cluster of 16 blocks


def gpu_of(arch, nth=0):
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    found = [device for device in devices if target_of(device).arch == arch]
    if len(found) <= nth:
        pytest.skip(f"this needs {nth + 1} of {arch}")
    return found[nth]


def current_context():
    return int(driver.call(cuda.cuCtxGetCurrent))


def rows(device="cuda", width=1000, dtype=torch.float32):
    return torch.randn(2, width).to(device, dtype)


def heads(device):
    return torch.randn(2, 150, 2, 64).to(device, torch.bfloat16)


def check_softmax(x):
    assert_accurate(softmax(x), x.double().softmax(-1), x.softmax(-1))


def check_attention(q):
    exact = reference.attention(q, q, q, causal=True)[0]
    plain = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True)
    assert_accurate(attention.flash_attn_func(q, q, q, causal=True), exact, plain.transpose(1, 2))


@pytest.fixture
def nothing_loaded(monkeypatch):
    """The driver gets each kernel anew, and no other test gets what this one loads."""
    monkeypatch.setattr(background, "_loads", {})
    binding.load.cache_clear()
    yield
    binding.load.cache_clear()


def calls(arch, device):
    torch.manual_seed(0)
    x, q = torch.randn(9, 1000).to(device), torch.randn(2, 150, 2, 64).to(device, torch.bfloat16)
    yield fused_softmax.softmax(x.repeat(1, 50).bfloat16()[:2])  # a cluster, where there are any
    yield attention.flash_attn_func(q, q[:, :99, :1], q[:, 1:100, 1:], causal=True)
    other = q.flip(1)  # the same plan, at other addresses
    yield attention.flash_attn_func(other, other[:, :99, :1], q[:, 1:100, 1:], causal=True)
    yield fused_softmax.softmax(x)
    if arch == "sm_90a":
        ones = x.new_zeros(64)
        fused_softmax.launch(add_one, ones, -1)
        yield ones
    yield fused_softmax.softmax(x[:1])
    yield fused_softmax.softmax(x[0].expand(3, -1))
    yield fused_softmax.softmax(x.double(), scale=0.1, mask=x[0] > 0, causal=True)
    yield fused_softmax.reduce(x.repeat(1, 40)[:1], "argmax")  # split, through a workspace
    yield fused_softmax.cross_entropy(x, torch.arange(9, device=device), ignore_index=3, label_smoothing=0.1)
    yield attention.flash_attn_func(q[:1, :1], q[:1], q[1:])
    flags = x[0] > 0
    yield attention.flash_attn_func(q, q, q, mask_mod=lambda b, h, i, j: flags[j] | (i == j) | flags[0])
    cache = torch.ones_like(q)
    yield attention.flash_attn_with_kvcache(q[:, :1], cache, cache, q[:, 1:2], q[:, 1:2], cache_seqlens=9)
    pages, table = q.view(-1, 12, 2, 64), torch.arange(24, dtype=torch.int32, device=device).view(2, 12)
    for size in (8, 12):  # the size of TMA's box is an argument, and only the first can use it
        yield attention.flash_attn_with_kvcache(
            q[:, :1], *[pages[:, :size]] * 2, block_table=table.repeat(1, 2)
        )
    tokens, edges = q[0].clone().requires_grad_(), torch.tensor([3, 3, 140], dtype=torch.int32, device=device)
    out = attention.flash_attn_varlen_func(tokens, tokens, tokens, edges, edges, 137, 137)
    yield from torch.autograd.grad(out, tokens, tokens)
    out = attention.flash_attn_func(q.requires_grad_(), q, q, deterministic=True)
    yield from torch.autograd.grad(out, q, q)
    heads = q[:1].half().transpose(1, 2)
    yield from torch.autograd.grad(tiled_attention.tiled_attention(heads, heads, heads, True)[0], q, heads)
    if arch == "sm_90a":
        yield hopper_attention.hopper_attention(heads, heads, heads, True)


@pytest.mark.parametrize(("arch", "count"), [("sm_90a", 5), ("sm_90a", None), ("sm_80", None)])
@exhaustive_except(count=5)
def test_the_driver_is_asked_for_what_the_emulator_runs(arch, count, launched):
    with (
        fused_softmax.emulate(arch, schedule="random"),
        mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as run,
    ):
        expected = list(islice(calls(arch, "cpu"), count))
    results = [result.cpu() for result in islice(calls(arch, gpu_of(arch)), count)]
    assert [each.geometry for each in launched] == [call.args[1] for call in run.call_args_list]
    assert all(map(torch.equal, results, expected))


def test_each_device_gets_its_own_launches_and_the_context_stays(launched, nothing_loaded):
    """Attention needs the opt-in to shared memory, and the wide row the one to its cluster, on both."""
    devices, before = [gpu_of("sm_90a", 0), gpu_of("sm_90a", 1), gpu_of("sm_80")], current_context()
    for device in devices:
        launched.clear()
        check_attention(heads(device))
        check_softmax(rows(device, WIDE, torch.bfloat16))
        assert {each.device for each in launched} == {device.index}
        assert current_context() == before


def test_a_launch_follows_the_current_stream_of_its_own_device(launched):
    x, other = rows("cuda:0"), rows("cuda:1")
    side = torch.cuda.Stream(x.device)
    check_softmax(x)
    with torch.cuda.stream(side):
        check_softmax(x)
        check_softmax(other)
    check_softmax(x)
    assert [each.stream for each in launched] == [0, side.cuda_stream, 0, 0]


@pytest.mark.parametrize("index", [0, 1])
def test_autograds_thread_launches_on_the_forward_pass_stream(index, launched):
    for stream in (torch.cuda.default_stream(index), torch.cuda.Stream(index)):
        x, grad = rows(f"cuda:{index}").requires_grad_(), rows(f"cuda:{index}")
        with torch.cuda.stream(stream):
            out = softmax(x)
        (actual,) = torch.autograd.grad(out, x, grad)
        exact, plain = (
            vjp(partial(torch.softmax, dim=-1), x.to(dtype), grad.to(dtype))[1]
            for dtype in (torch.float64, x.dtype)
        )
        assert_accurate(actual, exact, plain, factor=3)
        assert (launched[-1].device, launched[-1].stream) == (index, stream.cuda_stream)
        assert launched[-1].thread != threading.get_ident()


def test_a_new_thread_has_no_context_before_or_after(launched, nothing_loaded):
    q = heads(gpu_of("sm_90a"))  # tensor maps need a context too

    def contexts_around_a_call():
        before = current_context()
        check_attention(q)
        return before, current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contexts_around_a_call).result() == (0, 0)
    assert launched[0].context == current_context()


def test_threads_that_share_a_plan_keep_their_own_addresses():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_softmax, [rows() for _ in range(200)]))


def test_a_launch_stays_in_a_green_context(launched):
    x, primary, green = rows(), current_context(), torch.cuda.GreenContext.create(num_sms=16)
    check_softmax(x)
    green.set_context()
    try:
        inside = current_context()
        check_softmax(x)
    finally:
        green.pop_context()
    with torch.cuda.stream(green.Stream()):
        check_softmax(x)
    assert inside != primary and [each.context for each in launched] == [primary, inside, inside]


@pytest.mark.parametrize(("sms", "width"), [(8, 200_000), (1, WIDE)])
@exhaustive_except(sms=8)
def test_clusters_shrink_to_what_the_driver_says_fits(sms, width, launched):
    x = rows(gpu_of("sm_90a"), width, torch.bfloat16)
    check_softmax(x)
    with torch.cuda.stream(torch.cuda.GreenContext.create(num_sms=sms).Stream()):
        check_softmax(x)
    check_softmax(x)
    first, *between, last = (each.geometry.cluster for each in launched)
    assert (first, set(between), last) == (16, {sms}, 16)


def test_a_users_cluster_that_does_not_fit_is_refused(launched):
    x = torch.zeros(256, device=gpu_of("sm_90a"))
    with torch.cuda.stream(torch.cuda.GreenContext.create(num_sms=1).Stream()):
        with pytest.raises(RuntimeError, match=r"clusters of 2 blocks, and .* has room for 1"):
            fused_softmax.launch(pass_around, x, 4, -1)


@pytest.fixture
def cuda_12_2(launched):
    from tests.fake_gpu.torch_cuda import driver_version

    usual = driver_version().value
    driver_version().value = 12020
    driver.version.cache_clear()
    yield
    driver_version().value = usual
    driver.version.cache_clear()


def test_an_old_driver_is_asked_about_clusters_too(cuda_12_2, launched):
    check_softmax(rows(gpu_of("sm_90a"), WIDE, torch.bfloat16))
    assert launched[0].geometry.cluster == 16


def test_a_first_call_can_be_captured(nothing_loaded):
    x, graph = rows(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = softmax(2 * x).log()
    x.normal_()
    graph.replay()
    assert torch.equal(out, softmax(2 * x).log())


def test_an_old_driver_needs_a_call_before_the_capture(cuda_12_2, nothing_loaded):
    x, graph = rows(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(RuntimeError, match=r"12\.3 .* once before the capture"):
        softmax(x)
    expected = softmax(x)
    with torch.cuda.graph(graph):
        out = softmax(x.clone()[:1])  # a new plan, for a kernel that is loaded
    graph.replay()
    assert torch.equal(out, expected[:1])


@program({"x": T.Tensor((64, 64), "float16"), "out": T.Tensor((64, 32), "float16")})
def copy_by_tma(args):
    with T.Kernel(1, threads=128):
        tile = T.alloc_shared((64, 32), "float16")
        arrived = T.alloc_barrier(128)
        T.tma_copy(args.x[:, :32], tile, barrier=arrived)
        T.barrier_arrive(arrived)
        T.barrier_wait(arrived, 0)
        T.copy(tile, args.out)


@exhaustive
def test_a_small_tensors_map_does_not_read_ahead_on_blackwell(launched, monkeypatch):
    def copy_twice():
        plans.clear()
        for x in torch.randn(2, 64, 64).to(gpu_of("sm_120"), torch.float16):
            out = x.new_empty(64, 32)
            fused_softmax.launch(copy_by_tma, x, out)
            assert torch.equal(out, x[:, :32])

    copy_twice()
    monkeypatch.setattr(params, "_is_blackwell", lambda device: False)
    with pytest.raises(RuntimeError, match="read ahead"):
        copy_twice()


@pytest.mark.usefixtures("launched", "nothing_loaded")
class TestPlantedFaults:
    def test_a_wrong_stream(self, monkeypatch):
        monkeypatch.setattr(loader, "current_stream_getter", lambda: lambda device: 0)
        with (
            torch.cuda.stream(torch.cuda.Stream()),
            pytest.raises(RuntimeError, match="not PyTorch's current"),
        ):
            softmax(rows())

    def test_a_wrong_device(self, monkeypatch):
        monkeypatch.setattr(driver, "is_current", lambda device: True)
        with pytest.raises(RuntimeError, match=r"LAUNCH_FAILED: .*outside"):
            softmax(rows(gpu_of("sm_90a", 1)))
        with pytest.raises(RuntimeError, match="NO_BINARY_FOR_GPU"):
            softmax(rows(gpu_of("sm_80")))

    def test_no_context(self, monkeypatch):
        monkeypatch.setattr(driver, "is_current", lambda device: True)
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="INVALID_CONTEXT"):
            pool.submit(softmax, rows()).result()

    def test_a_missing_opt_in(self, monkeypatch):
        monkeypatch.setattr(loader, "_opt_in", lambda *_: None)
        with pytest.raises(RuntimeError, match=r"launch of forward.* not opted in to its shared memory"):
            check_attention(heads(gpu_of("sm_90a")))
        monkeypatch.setattr(loader._Launcher, "_check_clusters_fit", lambda _: None)
        with pytest.raises(RuntimeError, match="not opted in to its cluster size"):
            softmax(rows(gpu_of("sm_90a"), WIDE, torch.bfloat16))

    def test_a_sync_under_capture(self, monkeypatch):
        x, classes = rows(), torch.arange(2, device="cuda")
        monkeypatch.setattr(type(target_of(x.device)), "checks_values", True)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="a host sync"):
                fused_softmax.cross_entropy(x, classes)

    def test_a_load_under_capture(self, cuda_12_2, monkeypatch):
        x = rows()
        monkeypatch.setattr(loader, "_check_can_load", lambda *_: None)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            with (
                torch.cuda.graph(torch.cuda.CUDAGraph()),
                pytest.raises(RuntimeError, match="loads no module"),
            ):
                softmax(x)

    def test_a_tensor_map_beyond_the_limits(self, monkeypatch):
        encoded_map = params._EncodedMap

        def with_a_long_box(described, device):
            return encoded_map(described._replace(box=(*described.box[:-1], 257)), device)

        monkeypatch.setattr(params, "_EncodedMap", with_a_long_box)
        with pytest.raises(RuntimeError, match=r"tensor map of \w+, .* box sides are 1 to 256"):
            check_attention(heads(gpu_of("sm_90a")))
