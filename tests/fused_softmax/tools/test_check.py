"""`python -m fused_softmax check`, on the real families and on some that fail on purpose."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from attention.kernels.cpu import specs as cpu_specs
from attention.kernels.gpu import specs as gpu_specs
from attention.kernels.sm80 import specs as sm80_specs
from attention.kernels.sm90 import specs as sm90_specs
from fused_softmax import __main__ as commands
from fused_softmax import softmax
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Gpu, cpu_stand_in, native_cpu, target_of
from fused_softmax.tools.check import all_families
from fused_softmax.tools.family import Call, Family
from fused_softmax.tools.precompile import kernels_of
from tests import fake_gpu
from tests.support import exhaustive, python, quick


class Unbuildable(Spec):
    program = "fused_softmax.checks:no_such_program"


def misbehaving_softmax(x, fault):
    is_running = cpu_stand_in.get() is None  # and not just being asked for its kernels
    if fault == "hangs" and is_running:
        time.sleep(999)
    if fault == "crashes" and is_running:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "is refused":
        raise ValueError("x is too wide")
    if fault == "does not compile":
        binding.bind(target_of(x.device), Unbuildable())({})
    if fault == "has a wrong gradient":
        x.register_hook(lambda grad: grad * 1.001)
    return softmax(x) * {"is wrong": 1.001, "gives NaN": torch.nan}.get(fault, 1)


def planted(fault):
    return Call(
        partial(misbehaving_softmax, fault=fault), lambda x: x.softmax(-1), {"x": torch.randn(4, 99)}, ("x",)
    )


def check(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["fused_softmax", "check", *arguments])
    commands.main()


def test_each_failure_is_reported_and_stops_nothing(monkeypatch, capsys):
    reasons = {
        "is wrong": "the result is wrong: its error is 0.001,",
        "gives NaN": "the result is wrong: its error is inf,",
        "has a wrong gradient": "the gradient of x is wrong: its error is 0.001,",
        "crashes": "it crashed: Segmentation fault",
        "hangs": "it hung for 8 s",
        "is refused": "ValueError: x is too wide",
        "does not compile": "Unbuildable did not compile: AttributeError",
    }
    families = [Family(fault, partial(planted, fault)) for fault in (*reasons, "is right")]
    monkeypatch.setattr(commands, "all_families", lambda: families)
    monkeypatch.setenv("FUSED_SOFTMAX_TUNING", str(Path.home() / "tables"))
    with pytest.raises(SystemExit, match=r"^1$"):
        check(monkeypatch, "--device", "cpu", "--timeout", "8")

    progress, report, _ = capsys.readouterr().out.split("```")
    assert "\nok      is right\n" in progress and "is right" not in report
    machine, *failures = report.split("\nFAILED  ")
    assert f"FAILED: 7 of 8 families of kernels on {native_cpu()}" in machine
    assert f"PyTorch {torch.__version__}" in machine and "FUSED_SOFTMAX_TUNING=~/tables" in machine
    for failure, (fault, reason) in zip(failures, reasons.items(), strict=True):
        assert failure.startswith(fault) and reason in failure
    assert "softmax_backward(" in failures[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "convolution"], "matches no family"),
        (["--timeout", "0"], "--timeout must be over 0"),
        (["--timeout", "nan"], "--timeout must be over 0"),
        (["--device", "cuda:99"], "finds no GPU cuda:99"),
        (["--device", "mps"], "must be cpu, cuda or cuda:INDEX"),
        (["--emulate", "sm_75"], "too old"),
        (["--device", "cpu", "--emulate", "sm_80"], "not allowed with"),
    ],
)
@quick
def test_bad_arguments(monkeypatch, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        check(monkeypatch, *arguments)
    assert stop.value.code and message in f"{stop.value} {capsys.readouterr().err}"


def test_the_families_reach_every_attention_program():
    targets = native_cpu(), Gpu.named("sm_80"), Gpu.named("sm_90a")
    reached = {
        type(spec)
        for target in targets
        for family in all_families()
        for spec in kernels_of(family.launch, target)
    }
    defined = [x for specs in (cpu_specs, gpu_specs, sm80_specs, sm90_specs) for x in vars(specs).values()]
    programs = {kind for kind in defined if isinstance(kind, type) and hasattr(kind, "program")}
    assert programs and programs <= reached


def test_one_family_in_the_emulator():
    printed = python("-m", "fused_softmax", "check", "--emulate", "sm_80", "--only", "narrow").stdout
    assert "Passed: 1 of 1 families of kernels on emulated sm_80" in printed and "layout=coalesced" in printed


@pytest.mark.parametrize("place", ["--device=cpu", "--emulate=sm_80", "--emulate=sm_90a"])
@exhaustive
def test_every_family_passes(place):
    count = len(all_families())
    assert f"Passed: {count} of {count} " in python("-m", "fused_softmax", "check", place).stdout


@pytest.mark.skipif(bool(torch.version.cuda), reason="the fake GPU needs a CPU build of PyTorch")
@exhaustive
def test_every_family_passes_on_the_second_fake_gpu():
    count, variables = len(all_families()), fake_gpu.environment("sm_80", "sm_90a")
    printed = python("-m", "fused_softmax", "check", "--device=cuda:1", **variables).stdout
    assert f"Passed: {count} of {count} families of kernels on sm_90a" in printed and "\nDriver " in printed
