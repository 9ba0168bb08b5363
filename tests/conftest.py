import logging
import os
from collections import Counter
from contextlib import ExitStack
from functools import partial
from logging.handlers import BufferingHandler

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test processes share the cores
os.environ.pop("FUSED_SOFTMAX_QUIET", None)

import pytest
import torch

from attention.mods.numbers import histories
from fused_softmax.emulator import program
from fused_softmax.runtime.launching import binding
from fused_softmax.runtime.pytorch.dispatch import plans
from tests import economies, tiers
from tests.guards import Guards
from tests.support import BACKENDS, GPUS, REAL_GPU, ROOT, Backend


def pytest_configure(config):
    economies.stop_pytorchs_trace_log()
    if not economies.are_inherited():
        cleanups = ExitStack()
        cleanups.enter_context(economies.for_child_processes())
        config.add_cleanup(cleanups.close)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    made = yield
    if isinstance(made, list) and made:  # the cases of one test function, before any is deselected
        tiers.mark_cases(made)
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _holds_cuda_tensors(item):
            item.add_marker("cuda")  # so that it runs, whatever its tier


def _holds_cuda_tensors(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_on_cuda = "cuda" in map(parameters.get, ("backend", "gpu", "device"))
    return bool(REAL_GPU) and (is_on_cuda or item.path.is_relative_to(ROOT / "tests/gpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans():
    """Or a test that patches a planner could get an earlier test's plan, and leave its own to a later one."""
    plans.clear()
    histories.clear()


@pytest.fixture(autouse=True)
def tilelang_is_silent():
    """A user would see its warnings about our kernels."""
    heard = BufferingHandler(1000)
    logging.getLogger("tilelang").addHandler(heard)
    yield
    logging.getLogger("tilelang").removeHandler(heard)
    assert [record.getMessage() for record in heard.buffer if record.levelno == logging.WARNING] == []


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """An empty folder of tuning tables."""
    monkeypatch.setenv("FUSED_SOFTMAX_TUNING", str(tmp_path))


@pytest.fixture
def launches(monkeypatch):
    """The spec and the tensors of each launch."""
    seen, load = [], binding.load

    def launch(target, spec, arguments, tensors):
        seen.append((spec, tensors))
        load(target, spec)(arguments)(tensors)

    monkeypatch.setattr(binding, "load", lambda *kernel: lambda bound: partial(launch, *kernel, bound))
    return seen


@pytest.fixture
def traffic(monkeypatch):
    """The global bytes that each kind of emulated kernel moves, by tensor."""
    moved, load = {}, binding.load

    def counting(target, spec):
        def launch(arguments, tensors):
            program.traffic.clear()
            load(target, spec)(arguments)(tensors)
            moved.setdefault(type(spec), Counter()).update(program.traffic)

        return lambda arguments: partial(launch, arguments)

    monkeypatch.setattr(binding, "load", counting)
    return moved


@pytest.fixture
def poisoned(monkeypatch):
    """Outputs start as NaN, so that an element that no kernel writes is seen."""
    new_empty = torch.Tensor.new_empty

    def new_poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_poisoned)


@pytest.fixture(params=BACKENDS)
def backend(request, poisoned):
    with Backend(request.param).active() as backend:
        yield backend


@pytest.fixture(params=GPUS)
def gpu(request, poisoned):
    with Backend(request.param).active() as backend:
        yield backend


@pytest.fixture
def guards(poisoned, monkeypatch):
    """Every result and workspace gets a band on each side."""
    guards = Guards()
    monkeypatch.setattr(torch.Tensor, "new_empty", guards.allocator(255))
    monkeypatch.setattr(torch.Tensor, "new_zeros", guards.allocator(0))
    return guards
