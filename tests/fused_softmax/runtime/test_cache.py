"""The cache under abuse. Each process here sums three ones, which takes the cheapest kernel."""

import os
import shutil
import time
from multiprocessing import forkserver

import pytest

from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.cache.disk import cached_bytes, entry_sizes
from fused_softmax.runtime.compiling.cxx import build_library, find_compiler
from fused_softmax.runtime.targets import supported_simd_levels
from tests.forking import forked
from tests.support import python, quick

SETUP = """
import os, sys, threading, torch, attention, fused_softmax
def call(*_): assert fused_softmax.reduce(torch.ones(3), "sum") == 3
"""
CALL = SETUP + "call()\n"
EIGHT_PROCESSES = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(8) as pool: pool.map(call, range(8), 1)
"""
EIGHT_THREADS = """
import concurrent.futures
threading.stack_size(2**16)
with concurrent.futures.ThreadPoolExecutor(8) as pool: list(pool.map(call, range(8)))
assert threading.stack_size() == 2**16
"""
# Root may write anywhere, until it gives up that right.
OBEYING_PERMISSIONS = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    """Started under one test's cache, it would hand that folder to the processes of every later test."""
    forkserver.ensure_running()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def first_call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder, python("-c", CALL, FUSED_SOFTMAX_CACHE=folder)


@pytest.fixture
def filled(first_call, cache):
    return shutil.copytree(first_call[0], cache)


def compiler_that(line, folder):
    """It does this in a shell, and then compiles."""
    script = folder / "compiler"
    script.write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{line}\nexec {find_compiler()} "$@"\n')
    script.chmod(0o755)
    return script


def test_a_first_call_says_one_line(first_call):
    folder, done = first_call
    (line,) = done.stderr.splitlines()
    assert "compiling" in line and str(folder) in line and "FUSED_SOFTMAX_QUIET" in line and not done.stdout


def test_a_warm_call_needs_no_compiler_and_prints_nothing(filled):
    done = python("-c", CALL + "assert 'tilelang' not in sys.modules", PATH="")
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("rivals", [EIGHT_PROCESSES, EIGHT_THREADS], ids=["processes", "small threads"])
def test_eight_at_once_compile_once(cache, tmp_path, rivals):
    done = forked("-c", SETUP + rivals, CXX=compiler_that("echo >> runs", tmp_path), FUSED_SOFTMAX_QUIET=1)
    assert (tmp_path / "runs").read_text() == "\n" and done.stdout + done.stderr == ""


def test_a_process_that_is_killed_while_compiling_hinders_no_other(filled, tmp_path):
    compiler = compiler_that("mkdir once && kill -9 $PPID", tmp_path)
    assert forked("-c", CALL, fails=True, CXX=compiler, TMPDIR=tmp_path).returncode == -9
    forked("-c", CALL, CXX=compiler)


def test_truncated_entries_are_made_again(filled):
    sizes = {path: path.stat().st_size for path in filled.iterdir()}
    assert {path.suffix for path in sizes} == {".json", ".so"}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    forked("-c", CALL)
    assert all(path.stat().st_size == size for path, size in sizes.items())


@quick
def test_any_damage_is_noticed(cache):
    assert cached_bytes("entry", lambda: b"whole") == cached_bytes("entry", lambda: b"other") == b"whole"
    whole = (cache / "entry").read_bytes()
    for damaged in (*(whole[:size] for size in range(len(whole))), b"W" + whole[1:], whole + b"\0"):
        (cache / "entry").write_bytes(damaged)
        assert cached_bytes("entry", lambda: b"again") == b"again"


def test_a_read_only_cache_serves_what_it_has_and_says_what_it_cannot_keep(filled):
    def run():
        before = sorted(filled.iterdir())
        filled.chmod(0o555)
        done = python("-c", CALL, prefix=OBEYING_PERMISSIONS)
        filled.chmod(0o755)
        assert sorted(filled.iterdir()) == before
        return done.stderr

    assert run() == ""
    next(filled.glob("*.so")).unlink()
    (line,) = run().splitlines()
    assert "not kept" in line and "set FUSED_SOFTMAX_CACHE" in line


@pytest.mark.skipif(len(supported_simd_levels()) == 1, reason="this processor has one SIMD level")
def test_a_lesser_processor_does_not_take_this_ones_library(filled):
    forked("-c", CALL, FUSED_SOFTMAX_SIMD="portable")
    assert len({path.read_bytes() for path in filled.glob("*.so")}) == 2


def test_a_changed_header_flag_or_machine_is_built_again(cache, tmp_path, monkeypatch):
    include = tmp_path / "include"
    include.mkdir()
    for header, flag, machine in [
        (10, 1, "x86_64"),
        (20, 1, "x86_64"),
        (20, 2, "x86_64"),
        (20, 2, "aarch64"),
    ]:
        monkeypatch.setattr("platform.machine", lambda name=machine: name)
        (include / "a.h").write_text(f'extern "C" int answer() {{ return {header} + FLAG; }}')
        assert build_library('#include "a.h"', include, [f"-DFLAG={flag}"]).answer() == header + flag
    assert len(list(cache.glob("*.so"))) == 4


def entry(number, size=400_000):
    """Whether it had to be made."""
    made = []
    assert cached_bytes(f"{digest(number)}.ptx", lambda: made.append(1) or bytes(size)) == bytes(size)
    time.sleep(0.02)  # mtimes are coarse
    return bool(made)


@quick
def test_the_least_recently_used_go_first_and_the_users_files_stay(cache, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE_MB", "1")
    cache.mkdir()
    (cache / "notes.json").write_bytes(bytes(2_000_000))
    assert [entry(number) for number in (1, 2, 1, 3, 1, 2, 3)] == [True, True, False, True, False, True, True]
    assert entry(4, size=1_100_000) and entry(4, size=1_100_000)
    assert sum(entry_sizes().values()) <= 10**6 and (cache / "notes.json").exists()


@quick
def test_a_bad_bound_names_the_remedy(cache, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE_MB", "2G")
    with pytest.raises(ValueError, match="FUSED_SOFTMAX_CACHE_MB is '2G'; unset it, or make it a whole"):
        entry(1)


def test_readers_get_whole_entries_while_others_evict_them(cache):
    churn = """
import multiprocessing, random
from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.cache.disk import cached_bytes
def read(seed):
    for number in random.Random(seed).choices(range(8), k=150):
        content = bytes([number]) * 300_000
        assert cached_bytes(f"{digest(number)}.ptx", lambda: content) == content
with multiprocessing.get_context("fork").Pool(4) as pool: pool.map(read, range(4), 1)
"""
    assert "not kept" not in forked("-c", churn, FUSED_SOFTMAX_CACHE_MB=1).stderr
    assert 0 < sum(entry_sizes().values()) <= 10**6


def test_a_library_that_is_evicted_at_once_still_loads(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_SOFTMAX_CACHE_MB", "0")
    assert build_library('extern "C" int answer() { return 7; }', tmp_path, []).answer() == 7
    assert not list(cache.iterdir())


@pytest.mark.parametrize("room", [0, 300_000])
def test_a_full_disk_costs_one_warning_and_leaves_no_litter(cache, room):
    full = f"""
import resource, signal
from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.cache.disk import cached_bytes
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
for number in range(3):
    assert cached_bytes(f"{{digest(number)}}.ptx", lambda: bytes(400_000)) == bytes(400_000)
"""
    assert python("-c", full).stderr.count("not kept") == 1 and not list(cache.iterdir())


def test_clearing_removes_our_entries_alone(filled):
    (filled / "notes.json").touch()
    assert forked("-m", "fused_softmax", "clear").stdout.startswith("Removed 3 entries")
    assert [path.name for path in filled.iterdir()] == ["notes.json"]
