"""Calls from unusual places, and names that try to be code."""

import importlib.util
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from attention import flash_attn_func, flash_attn_with_kvcache
from fused_softmax import cross_entropy, emulate, launch, softmax
from fused_softmax.runtime.compiling.cxx import build_library
from fused_softmax.runtime.tuning.tables import table_path, tables_directory
from tests.support import python

HOSTILE = "a b'\"; touch owned; $(touch owned) `touch owned` */\n#error owned\n\\"


def everything(seed, learns=True):
    """The largest tiles of each kind of CPU program."""
    generator = torch.Generator().manual_seed(seed)
    x, q = (
        torch.randn(shape, generator=generator).requires_grad_() for shape in [(9, 50000), (2, 150, 2, 256)]
    )
    results = [softmax(x), softmax(x, 0), cross_entropy(x, torch.arange(9)), flash_attn_func(q, q, q)]
    gradients = torch.autograd.grad(results, (x, q), results) if learns else ()
    with torch.no_grad():
        return [*(result.detach() for result in results), *gradients, flash_attn_with_kvcache(q[:, :2], q, q)]


def test_eight_threads_with_small_stacks():
    usual = threading.stack_size(2**16)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(everything, range(8)))
    finally:
        threading.stack_size(usual)
    for seed, own in enumerate(results):
        torch.testing.assert_close(own, everything(seed))


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
def test_dataloader_workers_after_the_parent_has_used_its_threads():
    forward = partial(everything, learns=False)  # PyTorch's CUDA builds refuse a backward pass after a fork
    expected = list(map(forward, range(4)))
    loader = DataLoader(range(4), None, num_workers=2, collate_fn=forward, timeout=120)
    torch.testing.assert_close(list(loader), expected)


def test_a_dataloader_worker_can_be_the_first_to_compile(tmp_path):
    code = """
import torch, fused_softmax
sums = lambda n: fused_softmax.reduce(torch.ones(n + 2), "sum").item()
assert list(torch.utils.data.DataLoader(range(2), None, num_workers=2, collate_fn=sums)) == [2, 3]
"""
    python("-c", code, FUSED_SOFTMAX_CACHE=tmp_path)


def test_nothing_of_a_mod_but_its_arithmetic_reaches_the_kernel(launches):
    class Owned(float):
        __repr__ = __str__ = __format__ = lambda *_: HOSTILE

    tables = {HOSTILE: torch.randn(9)}

    def owned(owned_score, b, h, i, j):
        return owned_score * Owned(2) + tables[HOSTILE][j]

    owned.__name__ = owned.__qualname__ = owned.__doc__ = HOSTILE
    owned.__code__ = owned.__code__.replace(co_name=HOSTILE, co_filename=HOSTILE)
    q = torch.randn(1, 9, 1, 8)
    expected = flash_attn_func(q, q, q, softmax_scale=2, attn_mask=tables[HOSTILE])
    torch.testing.assert_close(flash_attn_func(q, q, q, softmax_scale=1, score_mod=owned), expected)
    spec = launches[-1][0]
    assert "owned" not in (repr(spec) + spec.build().script()).lower()


def test_paths_are_not_run(tmp_path, monkeypatch):
    folder = tmp_path / HOSTILE.replace("/", "")
    folder.mkdir()
    (folder / "a.h").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert build_library('#include "a.h"', folder, []).answer() == 42
    with emulate("sm_89"):
        assert (softmax(torch.ones(4)) == 0.25).all() and list(folder.glob("*.ptx"))
    assert list(tmp_path.iterdir()) == [folder]
    assert table_path(f"../{HOSTILE}").parent == tables_directory()


def test_the_path_of_a_users_kernel_is_not_compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / f"{HOSTILE.replace('/', '')}.py"
    path.write_text("""
import tilelang.language as T
@T.prim_func
def fill(x: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32):
        x[T.get_thread_binding()] = 1
""")
    spec = importlib.util.spec_from_file_location("users_kernel", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with emulate("sm_80"):
        x = torch.zeros(32)
        launch(module.fill, x)
    assert x.sum() == 32 and not (tmp_path / "owned").exists()
