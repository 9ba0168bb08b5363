"""The suite's own machinery: its tiers, its forked processes and its precompiled headers."""

import os
import subprocess
import textwrap

import pytest

from fused_softmax.runtime.compiling.cxx import LANGUAGE_FLAGS, find_compiler
from fused_softmax.runtime.targets import Cpu, native_cpu
from tests.forking import forked


def collected(folder, markers, tier, fails=False):
    """Returns what pytest prints when it collects a tier of a test that has these markers."""
    (folder / "test_sample.py").write_text(
        textwrap.dedent(f"""
        import pytest
        from tests.support import exhaustive_except, quick, quick_for

        @pytest.mark.parametrize("size", [1, 2, 3])
        @pytest.mark.parametrize("kind", ["a", "b"])
        @{markers}
        def test_it(kind, size): ...
        """)
    )
    arguments = ("--collect-only", "-q", "-p", "tests.conftest", "-m", tier, folder)
    return forked("-m", "pytest", *arguments, fails=fails, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).stdout


@pytest.mark.parametrize(
    ("marker", "tier", "expected"),
    [
        ('exhaustive_except(dict(kind="a", size=[1, 3]), dict(size=2))', "exhaustive", ["b-1", "b-3"]),
        ('quick_for(kind="b", size=3)', "quick", ["b-3"]),
    ],
)
def test_a_marker_chooses_cases_by_their_values(tmp_path, marker, tier, expected):
    lines = collected(tmp_path, marker, tier).splitlines()
    assert [line.partition("[")[2].rstrip("]") for line in lines if "::test_it[" in line] == expected


@pytest.mark.parametrize("values", ["size=[1, 4]", "length=1"])
def test_a_marker_that_names_no_case_is_an_error(tmp_path, values):
    assert "names no case" in collected(tmp_path, f"exhaustive_except({values})", "", fails=True)


def test_a_forked_process_reports_its_output_and_its_failure():
    done = forked("-c", "import os; print(os.environ['WORD']); 1 / 0", fails=True, WORD="hello")
    assert done.stdout == "hello\n" and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("simd", sorted({native_cpu().simd, "portable"}))
def test_the_precompiled_headers_serve_this_processors_flags_alone(simd):
    """With -H, g++ lists the headers that it reads, and marks a precompiled one with "!"."""
    command = [find_compiler(), *LANGUAGE_FLAGS, *Cpu(simd).flags, "-H", "-c", "-xc++", "-", "-o", os.devnull]
    done = subprocess.run(command, input="#include <omp.h>", text=True, capture_output=True, check=True)
    assert done.stderr.startswith("!") == (simd == native_cpu().simd)
