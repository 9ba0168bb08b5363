"""`python -m benchmarks`. No test here asserts a speed."""

import json

import pytest
import torch

from benchmarks import parts
from benchmarks.results import Results
from benchmarks.workload import Entry, Setting, Workload
from tests.support import exhaustive, python

CPU = Setting(torch.device("cpu"), torch.bfloat16)


@exhaustive
def test_the_rehearsal_runs_every_part(tmp_path):
    printed = python("-m", "benchmarks", "--rehearse", "--out", tmp_path).stdout
    data = json.loads((tmp_path / "results.json").read_text())
    timed = {record["part"] for record in data["timed"]}
    not_rehearsed = {"corners", "calls", "trainers", "peers", "models"}
    assert data["passed"] and timed == set(parts.PARTS) - {"correctness"} - not_rehearsed
    assert all((tmp_path / f"{part}.png").stat().st_size for part in timed)
    assert "Emulated" in (tmp_path / "results.md").read_text() and "cuDNN was not timed" in printed


@exhaustive
def test_the_cpu_comparison(tmp_path):
    done = python("-m", "benchmarks", "--device", "cpu", "--only", "cumsum, 512", "--out", tmp_path)
    assert "Speed-up" in done.stdout


def test_a_wrong_or_missing_peer_gets_no_time_and_a_wrong_result_of_ours_stops_the_run():
    def ones():
        return torch.ones(3)

    peers = {"PyTorch": ones, "wrong": lambda: -ones(), "missing": lambda: __import__("no_such_peer")}
    record = Workload(ones, peers, bytes=1).measure(CPU)
    assert (set(record["ms"]), set(record["untimed"])) == ({"ours", "PyTorch"}, {"wrong", "missing"})
    with pytest.raises(ArithmeticError, match="our result is wrong"):
        Workload(lambda: ones() * 0, peers).measure(CPU)


def test_an_interrupted_part_keeps_its_results_and_is_taken_up_again(tmp_path, monkeypatch):
    calls = []

    def peer(name):
        if name == "second" and "resumed" not in calls:
            raise KeyboardInterrupt
        calls.append(name)
        return torch.ones(1)

    def entries(setting):
        for name in ("first", "second"):
            yield Entry(
                name,
                "",
                lambda n=name: Workload(lambda: torch.ones(1), {"PyTorch": lambda: peer(n)}, bytes=1),
            )

    def run_part():
        return parts.Run(CPU, "bfloat16", Results(tmp_path, "this machine")).part("decode")

    monkeypatch.setattr(parts, "isolated", lambda work, seconds: [])
    monkeypatch.setitem(parts._TIMED, "decode", entries)
    monkeypatch.setattr(parts.ceilings, "measure", lambda setting: {"bytes": 1, "flops": 1})
    with pytest.raises(KeyboardInterrupt):
        run_part()
    calls[:] = ["resumed"]
    with monkeypatch.context() as hurried:
        hurried.setattr(parts, "_SECONDS", -1)
        assert not run_part()
    assert run_part() and "first" not in calls
    assert [record["name"] for record in Results(tmp_path, "this machine").data["timed"]] == [
        "first",
        "second",
    ]
    with pytest.raises(SystemExit, match="from another machine"):
        Results(tmp_path, "another")
