"""The package as users get it. Its dependencies are this environment's."""

import shutil
import subprocess

import pytest

from tests.support import ROOT, exhaustive_except, python

MAIN_JOB = """
import os, torch, attention, fused_softmax
assert all(package.__file__.startswith(os.environ["PYTHONPATH"]) for package in (attention, fused_softmax))
q = torch.randn(1, 70, 2, 64)
exact = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3).transpose(1, 2)
torch.testing.assert_close(attention.flash_attn_func(q, q, q), exact)
with fused_softmax.emulate("sm_80"):
    torch.testing.assert_close(fused_softmax.softmax(q[0, 0]), q[0, 0].softmax(-1))
"""


def built(checkout, kind):
    python("-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
    return next((checkout / "dist").iterdir())


def committed(checkout, _):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@invalid commit -m test"):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
    return f"git+file://{checkout}"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
@exhaustive_except(kind="sdist")
def test_the_main_job_runs_outside_the_checkout(tmp_path, kind):
    litter = shutil.ignore_patterns(".git", ".venv", ".*_cache", "build", "dist", "*.egg-info", "__pycache__")
    checkout, site = shutil.copytree(ROOT, tmp_path / "checkout", ignore=litter), tmp_path / "site"
    source = (committed if kind == "git" else built)(checkout, kind)
    python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source, cwd=tmp_path
    )

    def files(root):
        found = (path for name in ("attention", "fused_softmax") for path in (root / name).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix != ".pyc"}

    assert files(site) == files(checkout) and list(site.glob("*.dist-info/licenses/LICENSE"))
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"attention", "fused_softmax"}
    shutil.rmtree(checkout)
    python("-c", MAIN_JOB, cwd=tmp_path, PYTHONPATH=site)
