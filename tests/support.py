"""The back ends that the suite runs on, and its measure of accuracy."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fused_softmax
from fused_softmax.emulator.machine import Schedule
from fused_softmax.reference import allowed_error, promised_error, relative_error
from fused_softmax.runtime import targets
from fused_softmax.runtime.pytorch import dispatch
from fused_softmax.runtime.targets import SIMD_LEVELS, Cpu, Gpu, cpu_stand_in, supported_simd_levels
from tests import fake_gpu
from tests.forking import SECONDS_LIMIT

REAL_GPU = ["cuda"] if torch.cuda.is_available() else []
GPUS = ["sm_80", "sm_90a", *REAL_GPU]
BACKENDS = ["cpu", *GPUS]
ONE_GPU = ["sm_80", *REAL_GPU]  # for the row kernels, whose code is the same on every architecture

INF, NAN = torch.inf, torch.nan
ROOT = Path(__file__).parents[1]

# A test with none of these is in the usual tier. tiers.py describes the two that choose cases.
exhaustive = pytest.mark.exhaustive
exhaustive_except = pytest.mark.exhaustive_except
quick = pytest.mark.quick
quick_for = pytest.mark.quick_for


def python(*arguments, cwd=ROOT, prefix=(), fails=False, **environment):
    """Runs a fresh interpreter, which must succeed, or with `fails` must not."""
    command = [*prefix, sys.executable, *arguments]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=SECONDS_LIMIT
    )
    assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def in_a_group(ranks, jobs, folder):
    """Runs each `job(rank, ranks)` in Gloo processes on loopback."""
    arguments = (ranks, folder / "store", jobs)
    torch.multiprocessing.start_processes(_member, arguments, ranks, start_method="forkserver")


def _member(rank, ranks, store, jobs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=10), ranks, rank)
    for job in jobs:
        job(rank, ranks)
    dist.barrier()
    dist.destroy_process_group()


def afresh(function, *arguments, **options):
    """As the first call of a process."""
    with mock.patch.object(dispatch, "plans", {}):
        return function(*arguments, **options)


def opcheck(op, /, **arguments):
    in_order = [arguments.pop(parameter.name) for parameter in op.overload._schema.arguments]
    assert not arguments
    torch.library.opcheck(op.overload, tuple(in_order))


@contextmanager
def no_host_sync():
    """Waiting for the GPU is an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on(*names):
    """Runs a test on these back ends instead of the usual ones."""
    return pytest.mark.parametrize("backend", names, indirect=True)


@contextmanager
def processors(count):
    """Gives the emulated GPU, if there is one, that many SMs."""
    target = cpu_stand_in.get()
    token = cpu_stand_in.set(replace(target, processors=count) if isinstance(target, Gpu) else target)
    try:
        yield
    finally:
        cpu_stand_in.reset(token)


def _fake_processors(count):
    """Likewise for the fake GPU."""
    usual = targets.selection.cuda_gpu
    if not fake_gpu.IS_ACTIVE:
        return nullcontext()
    return mock.patch.object(
        targets.selection, "cuda_gpu", lambda index: replace(usual(index), processors=count)
    )


@contextmanager
def emulated(arch, schedule="random"):
    """With so few SMs that a persistent block takes several tiles."""
    with fused_softmax.emulate(arch, schedule=schedule), processors(3):
        yield


@dataclass(frozen=True)
class Backend:
    """ "cpu", a SIMD level, an emulated architecture, or "cuda"."""

    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def is_cpu(self):
        return self.name == "cpu" or self.name in SIMD_LEVELS

    @property
    def is_emulated(self):
        return self.name.startswith("sm_") or (self.name == "cuda" and fake_gpu.IS_ACTIVE)

    @property
    def dtype(self):
        """What attention is tested in, unless the dtype is the point."""
        return torch.float32 if self.is_cpu else torch.bfloat16

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype or self.dtype, device=self.device)

    @contextmanager
    def sampling(self, sms=2**20):
        """Emulated launches are checked whole, but only their first and last blocks run, a task each."""
        with (
            mock.patch.object(Schedule, "blocks", lambda _, n: sorted({*range(n)[:16], *range(n)[-16:]})),
            processors(sms),
            _fake_processors(sms),
        ):
            yield

    @contextmanager
    def active(self):
        if self.name.startswith("sm_"):
            with emulated(self.name):
                yield self
            return
        if self.name in SIMD_LEVELS and self.name not in supported_simd_levels():
            pytest.skip(f"this processor has no {self.name}")
        token = cpu_stand_in.set(Cpu(self.name) if self.name in SIMD_LEVELS else None)
        try:
            yield self
        finally:
            cpu_stand_in.reset(token)


def assert_accurate(actual, exact, plain, factor=2, what="the result"):
    """`exact` is float64, and `plain` the same formula in PyTorch at the dtype under test."""
    error, allowed = relative_error(actual, exact), allowed_error(plain, exact, factor)
    assert error <= allowed, f"{what} has error {error:.3g}, over {allowed:.3g}"


def assert_as_promised(actual, exact, plain, factor=2, what="the result"):
    """For float32 problems too many or too small for `assert_accurate`'s stricter bound."""
    assert relative_error(actual, exact) <= promised_error(plain, exact, factor), what


class Sweep:
    """`assert_accurate` for many small float32 problems taken as one: our worst against PyTorch's worst.

    Alone, one or two in a hundred would fail, where PyTorch's few roundings happen to cancel.
    """

    def __init__(self):
        self._worst = {}

    def __call__(self, actual, exact, plain, factor=2, what="the result"):
        if plain.dtype != torch.float32:
            return assert_accurate(actual, exact, plain, factor, what)
        errors = relative_error(actual, exact), allowed_error(plain, exact, factor)
        self._worst[what] = tuple(map(max, errors, self._worst.get(what, errors)))

    def check(self):
        assert {what: pair for what, pair in self._worst.items() if not pair[0] <= pair[1]} == {}


def assert_values(actual, expected):
    """Each element is within a few units of rounding of its own expected value."""
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    rtol = 2 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=rtol, atol=0, equal_nan=True)


def surrounded_by_nan(tensor, margin=8):
    """The same values as a view into NaNs: strided, and with nothing valid next to it."""
    padded = torch.nn.functional.pad(tensor, (margin, margin) + (1, 1) * (tensor.dim() - 1), value=NAN)
    return padded[(slice(1, -1),) * (tensor.dim() - 1) + (slice(margin, -margin),)]


def spread_out(tensor, dim):
    """The same values, with the last index of `dim` more than 2^31 elements from the first."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = (2**31 // (tensor.shape[dim] - 1) // 64 + 1) * 64 + tensor.numel()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
