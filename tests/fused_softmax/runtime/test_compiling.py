"""Kernels compile side by side, and those of a backward pass beside the forward's."""

import os
import pty
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import pytest
import torch

from attention import flash_attn_func
from fused_softmax import cross_entropy, log_softmax, softmax
from fused_softmax.runtime.cache import disk
from fused_softmax.runtime.launching import background
from fused_softmax.runtime.targets import Gpu, cpu_stand_in
from tests.support import ROOT, python, quick


@dataclass(frozen=True)
class Noting(Gpu):
    """Its kernels do nothing. With `misses`, each takes until the first wait for any."""

    events: list = field(default_factory=list, compare=False)
    waited: threading.Event = field(default_factory=threading.Event)
    misses: list = field(default_factory=list, compare=False)

    def load(self, spec):
        if self.misses:
            disk.on_miss.get()()
            assert self.waited.wait(60)
        return lambda arguments: lambda tensors: self.events.append(("launch", spec))


@pytest.fixture
def noting(monkeypatch):
    gpu, start, finish = Noting.named("sm_90a"), background.start, background.finish
    monkeypatch.setattr(background, "start", lambda *key: gpu.events.append(("start", key[1])) or start(*key))
    monkeypatch.setattr(background, "finish", lambda kernel: gpu.waited.set() or finish(kernel))
    token = cpu_stand_in.set(gpu)
    yield gpu
    cpu_stand_in.reset(token)


CALLS = {
    "attention": lambda x: flash_attn_func(x, x, x, causal=True),
    "attention with a bias": lambda x: flash_attn_func(x, x, x, attn_mask=x[0, :, 0, :1].expand(-1, 200)),
    "attention with sinks": lambda x: flash_attn_func(x, x, x, learnable_sink=x[0, 0, :, 0]),
    "softmax": softmax,
    "split rows": lambda x: softmax(x.flatten().repeat(100)),
    "masked log_softmax": lambda x: log_softmax(x, mask=x > 0),
    "mean loss": lambda x: cross_entropy(x[0, :, 0], torch.zeros(200).long()),
    "each loss": lambda x: cross_entropy(x[0, :, 0], torch.zeros(200).long(), reduction="none"),
}


def step(name, gpu):
    """The specs that were started before the first launch, and those that were launched."""
    result = CALLS[name](torch.zeros(1, 200, 2, 64, dtype=torch.float16, requires_grad=True))
    result.backward(torch.ones_like(result))
    first = [kind for kind, _ in gpu.events].index("launch")
    return {spec for _, spec in gpu.events[:first]}, {spec for kind, spec in gpu.events if kind == "launch"}


@pytest.mark.parametrize("name", CALLS)
@quick
def test_a_step_starts_all_its_kernels_and_no_other_before_it_waits_for_one(name, noting):
    noting.misses.append(True)
    started, launched = step(name, noting)
    assert started == launched and len(launched) > 1


@quick
def test_a_forward_pass_that_is_in_the_cache_starts_no_other_kernel(noting):
    started, launched = step("attention", noting)
    assert len(started) == 1 < len(launched)


def test_a_kernel_that_failed_to_compile_is_tried_again(noting, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Noting, "load", lambda *_: 1 / 0)
        softmax(torch.zeros(3))
    softmax(torch.zeros(3))
    assert noting.events[-1][0] == "launch"


def test_a_terminal_sees_what_is_being_compiled_and_a_fork_waits_for_it(tmp_path):
    code = """
import os, torch, fused_softmax
x = torch.ones(3, 8, requires_grad=True)
y = fused_softmax.softmax(x)
child = os.fork()
if not child:
    y.backward(y)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    reader, terminal = pty.openpty()
    settings = os.environ | {"FUSED_SOFTMAX_CACHE": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=settings, stderr=terminal, check=True, timeout=600
    )
    assert b"] Compiling softmax for the CPU" in os.read(reader, 2**16)


def test_ctrl_c_ends_a_compile():
    code = """if True:
        import os, signal, time, torch, fused_softmax
        from fused_softmax.runtime.targets import Cpu

        def load(*_):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(50)
            print("done", flush=True)

        Cpu.load = load
        signal.signal(signal.SIGINT, signal.default_int_handler)
        fused_softmax.softmax(torch.ones(3))"""
    done = python("-c", code, fails=True)
    assert "KeyboardInterrupt" in done.stderr and not done.stdout
