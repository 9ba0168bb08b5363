"""The benchmark's peers, in processes of their own. No test here asserts a speed."""

import os
import signal
import threading
from collections import defaultdict
from importlib.util import find_spec

import pytest
import torch

from benchmarks import contest, peer_workloads
from benchmarks.cpu_peers import pytorch
from benchmarks.cpu_peers.problems import Attention, Softmax
from benchmarks.results import Results
from benchmarks.side_process import Prepared, SideError, SideProcess
from benchmarks.workload import Setting
from fused_softmax.reference import relative_error
from tests.support import python

CPU = Setting(torch.device("cpu"), torch.float32)


def spinning():
    """Leaves a busy thread behind, as a thread pool does."""

    def spin():
        while True:
            pass

    threading.Thread(target=spin, daemon=True).start()
    return Prepared(lambda: torch.tensor([os.getpid(), torch.get_num_threads()]), remarks=lambda: {"A": "b"})


def crashing():
    os.kill(os.getpid(), signal.SIGKILL)


def over_the_columns(problem, dtype):
    return Prepared(lambda: problem.logits(dtype).softmax(0))


@pytest.fixture
def processes(monkeypatch):
    started = defaultdict(SideProcess)
    monkeypatch.setattr(contest, "_processes", started)
    yield started
    for process in started.values():
        process.close()


def test_a_side_is_stopped_between_requests_and_survives_errors_and_crashes(processes):
    side = processes["side"]
    pid, threads = side.prepare(f"{__name__}:spinning").int().tolist()
    assert pid != os.getpid() and threads == torch.get_num_threads()
    assert side.burst(2) > 0 and side.remarks() == {"A": "b"}
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])

    with pytest.raises(SideError, match="No module named 'no_such_peer'"):
        side.prepare("no_such_peer:attention")
    with pytest.raises(SideError, match="it crashed with exit code -9"):
        side.prepare(f"{__name__}:crashing")
    assert side.prepare(f"{__name__}:spinning")[0] != pid


def test_the_table_names_the_fastest_right_peer(processes, tmp_path):
    sides = {name: peer_workloads.SOFTMAX_SIDES[name] for name in ("ours", "PyTorch")}
    sides["wrong"] = f"{__name__}:over_the_columns"
    record = contest.Contest(Softmax(8, 1024), torch.float32, sides, bytes=1).measure(CPU)
    assert set(record["ms"]) == {"ours", "PyTorch"} and record["fastest"] == "PyTorch"

    results = Results(tmp_path, "this machine")
    results.data["ceilings"]["float32"] = {"bytes": 1, "flops": 1}
    results.data["timed"].append(dict(part="peers", name="softmax", size="", dtype="float32") | record)
    table = results.report("peers")
    assert "Fastest peer" in table and "wrong was not timed: ArithmeticError: its result is wrong" in table


@pytest.mark.parametrize(
    "side, package",
    [
        ("ONNX Runtime MHA", "onnxruntime"),
        ("ONNX Runtime GQA", "onnxruntime"),
        ("OpenVINO", "openvino"),
        ("zentorch", "zentorch"),
        ("vLLM", "vllm"),
    ],
)
def test_an_installed_peer_computes_the_same(side, package, processes):
    if find_spec(package) is None:  # importing it here would leave its telemetry on
        pytest.skip(f"{package} is not installed")
    problems = [
        Attention(2, 3, 37, 37, 64),
        Attention(1, 2, 130, 130, 64, causal=True),
        Attention(1, 2, 4, 300, 64),
    ]
    cases = [(peer_workloads.ATTENTION_SIDES[side], pytorch.attention, each) for each in problems]
    cases += [
        (function, pytorch.softmax, Softmax(10, 100))
        for name, function in peer_workloads.SOFTMAX_SIDES.items()
        if side.startswith(name)
    ]
    for function, reference, problem in cases:
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
            run, result, _ = reference(problem, dtype)
            assert (
                relative_error(processes[side].prepare(function, problem, dtype), result(run())) < tolerance
            )


@pytest.mark.skipif(not (find_spec("openvino") and find_spec("onnxruntime")), reason="needs the peers extra")
def test_the_peers_telemetry_is_off():
    code = (
        "import os, sys; from benchmarks.cpu_peers import onnx_runtime, open_vino;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'openvino_telemetry' in sys.modules)"
    )
    assert python("-c", code).stdout.split() == ["1", "False"]
