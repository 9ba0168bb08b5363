"""Turns `patch_flash_attn` on as Python starts. `python -m attention run` puts this folder on PYTHONPATH."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent


def _run(spec: ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _load(name: str) -> ModuleType:
    """Imports a module of `attention.shim` without its packages, which would import PyTorch."""
    return _run(
        importlib.util.spec_from_file_location(f"attention.shim.{name}", _FOLDER.parent / f"{name}.py")
    )


def _start() -> None:
    sys.path.remove(str(_FOLDER))
    names = _load("names")
    _load("transformers_checks")
    finder = _load("finder")
    only = os.environ.get(names.ONLY_VARIABLE)
    for release in names.chosen_releases(int(only) if only else None):
        finder.Finder(release).install()
    hidden = PathFinder.find_spec("sitecustomize")  # Python runs only the first file of this name
    if hidden is not None:
        _run(hidden)


if __name__ == "sitecustomize":
    _start()
