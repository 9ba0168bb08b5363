"""What `patch_flash_attn` does to imports and metadata, and `python -m attention run`."""

import importlib.metadata
import importlib.util
import json
import pickle
import re
import sys

import pytest

from attention import patch_flash_attn
from attention.shim.names import SOURCES
from tests.forking import forked
from tests.support import ROOT, exhaustive, python, quick


def assert_unpatched():
    assert importlib.util.find_spec("flash_attn_interface") is None
    assert not hasattr(sys.modules.get("flash_attn"), "flash_attn_func")
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")


@quick
def test_nothing_is_shadowed_unless_a_handle_asks():
    assert_unpatched()
    with patch_flash_attn() as first:
        from flash_attn.layers import rotary

        with patch_flash_attn():
            first.remove()
            assert importlib.import_module("flash_attn.layers.rotary") is rotary
    assert_unpatched()
    assert "flash_attn.layers.rotary" not in sys.modules


def test_one_version_alone():
    def found():
        return [importlib.util.find_spec(name) is not None for name in ("flash_attn.layers", "flash_attn_3")]

    with patch_flash_attn(only=2):
        assert found() == [True, False]
        with patch_flash_attn():
            assert found() == [True, True]
        assert found() == [True, False]
    with pytest.raises(ValueError, match="only must be 2, 3 or None"):
        patch_flash_attn(only=4)

    code = "from importlib.metadata import *; print(*(d.name for d in distributions()))"
    names = forked("-m", "attention", "run", "--only", "3", "-c", code).stdout.split()
    assert "flash-attn-3" in names and "flash-attn" not in names


def test_versions_and_metadata(patched):
    for module, distribution, version in [
        ("flash_attn", "flash-attn", "2.8.3"),
        ("flash_attn_3", "flash-attn-3", "3.0.0"),
    ]:
        assert importlib.util.find_spec(module).origin == patched(module).__file__
        assert patched(module).__version__ == version
        assert importlib.metadata.version(module) == importlib.metadata.version(distribution) == version
    owners = importlib.metadata.packages_distributions()
    assert owners["flash_attn"][0] == "flash-attn"
    assert owners["flash_attn_interface"] == ["flash-attn-3"]
    assert list(importlib.metadata.distributions(name="flash-attn", path=sys.path[-1:])) == []  # as pip asks


def test_the_docs_list_every_name(patched):
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/flash-attn.md").read_text()))
    for module in SOURCES:
        if SOURCES[module]:
            names = {name for name in vars(patched(module)) if not name.startswith("__")}
            submodules = {name for name in names if f"{module}.{name}" in SOURCES}
            assert {module, *(names - submodules)} - documented == set()


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("from flash_attn import flash_attn_unpadded_func", "write varlen for unpadded"),
        ("from flash_attn.flash_attn_interface import flash_attn_gpu", "docs/flash-attn.md"),
        ("from flash_attn.ops.triton.layer_norm import RMSNorm", "torch.nn.RMSNorm"),
        ("from flash_attn.ops import fused_dense", "torch.nn.Linear"),
        ("import flash_attn.models.gpt", "use transformers"),
        ("from flash_attn.modules.mha import ParallelMHA", "use MHA"),
    ],
)
def test_another_name_is_an_import_error_with_a_remedy(patched, statement, remedy):
    with pytest.raises(ImportError, match=remedy):
        exec(statement)


def test_probing_for_a_name_raises_nothing(patched):
    assert importlib.util.find_spec("flash_attn.ops.fused_dense") is None
    assert not hasattr(patched("flash_attn"), "flash_attn_unpadded_func")
    assert patched("flash_attn").flash_attn_interface.flash_attn_func is patched("flash_attn").flash_attn_func


def test_functions_and_modules_can_be_pickled(patched):
    layer = patched("flash_attn.modules.mha").MHA(16, 2, rotary_emb_dim=4)
    layer.function = patched("flash_attn").flash_attn_func
    assert pickle.loads(pickle.dumps(layer)).function is layer.function


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder on the path that stands for site-packages, with flash-attn 4 in it."""
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/cute.py").write_text("version = 4")
    monkeypatch.syspath_prepend(tmp_path)
    names = ("flash_attn", "flash_attn.cute")
    earlier = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    yield tmp_path / "flash_attn"
    for name in names:
        sys.modules.pop(name, None)
    sys.modules.update(earlier)


def test_an_installed_flash_attn_is_hidden_unless_it_is_imported(installed):
    (installed / "__init__.py").write_text("__version__ = 'real'")
    (installed / "models.py").touch()
    with patch_flash_attn():
        assert importlib.import_module("flash_attn").__version__ == "2.8.3"
        assert importlib.util.find_spec("flash_attn.models") is None
        assert importlib.import_module("flash_attn.cute").version == 4
    assert importlib.import_module("flash_attn").__version__ == "real"
    with pytest.raises(RuntimeError, match=r"flash_attn is already imported, from .*__init__.py"):
        patch_flash_attn()
    assert importlib.util.find_spec("flash_attn_interface") is None


def test_version_4_may_be_imported_first(installed):
    cute = importlib.import_module("flash_attn.cute")
    namespace = sys.modules["flash_attn"]
    with patch_flash_attn():
        assert importlib.import_module("flash_attn").cute is cute
        assert importlib.import_module("flash_attn").__version__ == "2.8.3"
    assert sys.modules["flash_attn"] is namespace


REPORT = """
import importlib.metadata, json, multiprocessing, os, subprocess, sys

def version():
    return importlib.metadata.version("flash-attn")

if __name__ == "__main__":
    start = [sys.argv, sys.path, __file__, __package__, "torch" in sys.modules, os.environ.get("CUSTOMISED")]
    print(json.dumps(start))
    if importlib.util.find_spec("flash_attn_interface"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(version) == "2.8.3"
        child = "import importlib.metadata as m; print(m.version('flash-attn-3'))"
        print(subprocess.check_output([sys.executable, "-c", child], text=True), end="")
    sys.exit(3)
"""


@pytest.mark.parametrize("how", ["script", "module"])
def test_run_starts_a_program_as_python_does(tmp_path, how):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMISED'] = 'True'")
    program = [tmp_path / "report.py"] if how == "script" else ["-u", "-m", "report"]
    arguments = (*program, "-I", "--help", "two words")
    plain = python(*arguments, fails=True, PYTHONPATH=tmp_path)
    ours = forked("-m", "attention", "run", *arguments, fails=True, PYTHONPATH=tmp_path)
    assert json.loads(plain.stdout)[-2:] == [False, "True"]
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout + "3.0.0\n", "", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "usage:"),
        (["walk", "x.py"], "usage:"),
        (["run", "--only", "4", "x.py"], "must be 2 or 3"),
        (["run", "-X", "dev", "-uI", "x.py"], "under -uI"),
    ],
)
def test_run_refuses(arguments, message):
    assert message in forked("-m", "attention", *arguments, fails=True).stderr


def test_a_file_that_hides_the_package_is_named(tmp_path):
    (tmp_path / "attention.py").touch()
    (tmp_path / "train.py").write_text("import flash_attn")
    done = forked("-m", "attention", "run", tmp_path / "train.py", fails=True)
    assert f"{tmp_path}/attention.py hides fused-softmax's package" in done.stderr


UNEDITED = """
import os, torch
from transformers import AutoConfig, AutoModel
from transformers.utils import is_flash_attn_2_available
import attention

attention.patch_flash_attn().remove()  # the launcher's patch stays
import flash_attn

assert is_flash_attn_2_available()
sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
config = AutoConfig.for_model("llama", **sizes)
model = AutoModel.from_config(config, attn_implementation="flash_attention_2")
tokens = torch.arange(9)[None]
ours = model(tokens)[0]
model.set_attn_implementation("eager")
torch.testing.assert_close(ours, model(tokens)[0])
model.set_attn_implementation("flash_attention_3")
torch.testing.assert_close(ours, model(tokens)[0])
print("rank", os.environ["RANK"], "agrees")
"""


@exhaustive
def test_torchruns_workers_and_a_transformers_that_is_imported_later(tmp_path):
    (tmp_path / "train.py").write_text(UNEDITED)
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")
    done = forked("-m", "attention", "run", "-m", "torch.distributed.run", *rendezvous, tmp_path / "train.py")
    assert "rank 0 agrees" in done.stdout
