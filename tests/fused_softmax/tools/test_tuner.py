"""The tuner's logic, on candidates that misbehave on purpose, and its table."""

import json
import os
import signal
import time
from dataclasses import dataclass

import pytest
import torch

from fused_softmax import emulate, plan
from fused_softmax.runtime.targets import Gpu, target_of
from fused_softmax.runtime.tuning.tables import TableError, read_table, store_winner, table_path, winners_for
from fused_softmax.tools.case import Case, require_accurate
from fused_softmax.tools.isolation import Failure
from fused_softmax.tools.tuner import Tuner, all_cases, winner
from tests.support import exhaustive_except, quick

DEVICE = "emulated sm_90a"
tuner = Tuner(torch.device("cpu"), "sm_90a", timeout=8)

# A table as it was first released. Every later release must honour it.
VERSION_1 = """{"device": "emulated sm_90a", "version": 1, "winners": {
 "attention forward, bfloat16, dim 128, dense, causal":
  {"candidate": "hand-scheduled 128x176 on 256", "ms": 1.5},
 "softmax, bfloat16, up to 32768 columns": {"candidate": "8192 to a block", "ms": 0.2}}}"""


@dataclass(frozen=True)
class Pretence(Case):
    name: str = ""
    behaviours: tuple[str, ...] = ()

    def candidates(self, gpu):
        with emulate("sm_90a"):
            return {
                name: None if name == "broken" else plan("softmax", (1, 8))._spec for name in self.behaviours
            }

    def checked_call(self, device, tiny):
        behaviour = target_of(device).choose(
            self.name, {name: name for name in ("unchosen", *self.behaviours)}
        )
        if behaviour == "crashes":
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGSEGV)
        one = torch.ones(3)
        require_accurate("the result", one + 1e-3 * (behaviour == "wrong"), one, one, 2)
        return lambda: time.sleep({"slow": 0.5, "fast": 0.01, "hangs": 999}[behaviour])


def test_the_fastest_right_candidate_is_stored_and_the_others_reported(tables, capsys):
    store_winner(DEVICE, "another", ("kept", 1.0))
    store_winner(DEVICE, "hopeless", ("wrong", 1.0))
    mixed = Pretence("mixed", ("slow", "wrong", "crashes", "hangs", "broken", "fast"))
    tuner.tune([mixed, Pretence("hopeless", ("wrong",))])
    assert winners_for(DEVICE) == {("another", "kept"), ("mixed", "fast")}
    report = capsys.readouterr().out
    for line in [
        "* fast",
        "wrong: dropped: ArithmeticError",
        "crashed: Segmentation",
        "hung",
        "broken: dropped",
    ]:
        assert line in report


def test_the_default_wins_a_draw():
    assert winner({"default": 1.0, "other": 0.995}) == ("default", 1.0)
    assert winner({"default": 1.0, "other": 0.9}) == ("other", 0.9)
    assert winner({"default": Failure("")}) is None


@quick
def test_the_planners_read_a_stored_table_for_its_device_alone(tables):
    from attention.kernels.variant import Variant
    from attention.plan.backends import chosen_kernel
    from attention.plan.gpu.tiles import KernelCase
    from attention.plan.protocols import Program

    def choices(arch):
        with emulate(arch):
            case = KernelCase(Program.FORWARD, Variant("bfloat16"), (128, 128), is_banded=True)
            forward = chosen_kernel(target_of(torch.device("cpu")), case)
            return forward.keys, plan("softmax", (99, 32768), torch.bfloat16)._spec.cluster

    assert choices("sm_90a") == (128, 2)
    table_path(DEVICE).write_text(VERSION_1)
    assert choices("sm_90a") == (176, 4)
    assert choices("sm_100a") == (32, 2)


def test_an_unknown_candidate_leaves_the_default():
    assert Gpu.named("sm_80").preferring("case", "from the future").choose("case", {"a": 1, "b": 2}) == 1


@pytest.mark.parametrize(
    "damage",
    [VERSION_1[:99], "", "[]", "\xff", VERSION_1.replace('"version": 1', '"version": 2'), '{"version": 1}'],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore:the tuning table")
@quick
def test_a_damaged_table_is_reported_and_left_as_it_is(tables, damage):
    table_path(DEVICE).write_text(damage, "latin-1")
    with pytest.warns(UserWarning, match=r"cannot be read.*move it away"), emulate("sm_90a"):
        assert plan("softmax", (99, 32768), torch.bfloat16)._spec.cluster == 2
    for change in (lambda: tuner.tune([]), lambda: store_winner(DEVICE, "case", ("name", 1.0))):
        with pytest.raises(TableError, match=r"emulated\+sm_90a\.json"):
            change()
    assert table_path(DEVICE).read_text("latin-1") == damage


@quick
def test_storing_keeps_the_rest_of_a_table(tables):
    table_path(DEVICE).write_text(VERSION_1)
    store_winner(DEVICE, "new", ("name", 2.0))
    assert read_table(DEVICE)["winners"] == json.loads(VERSION_1)["winners"] | {
        "new": {"candidate": "name", "ms": 2.0}
    }


@quick
def test_cases_have_distinct_names_and_candidates():
    cases = all_cases(torch.bfloat16)
    assert len({case.name for case in cases} - {""}) == len(cases)
    assert all(case.candidates(Gpu.named(arch)) for case in cases for arch in ("sm_86", "sm_90a"))


@pytest.mark.parametrize(
    "name",
    [
        "attention forward, bfloat16, dim 64, dense, full",
        "attention backward, bfloat16, dim 64, packed, causal",
        "attention decode, bfloat16, dim 128, cached, full",
        "softmax_backward, bfloat16, up to 1024 columns",
    ],
)
@exhaustive_except(name="attention forward, bfloat16, dim 64, dense, full")
def test_a_case_runs_the_candidate_that_is_on_trial(tables, launches, name):
    (case,) = (case for case in all_cases(torch.bfloat16) if case.name == name)
    candidate, spec = list(case.candidates(Gpu.named("sm_90a")).items())[-1]
    store_winner(DEVICE, name, (candidate, 0))
    with emulate("sm_90a"):
        case.checked_call(torch.device("cpu"), tiny=True)
    assert spec in dict(launches)
