"""Answers Python's imports of flash-attn's modules, and its queries about their distributions.

Python runs this file as it starts, so it imports only the standard library. PyTorch is first imported with
one of the modules, which leaves a script time to set PyTorch's environment variables.
"""

import dis
import functools
import importlib.abc
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from attention.shim.names import SOURCES, VERSION_4, Release, is_package, missing
from attention.shim.transformers_checks import TransformersCheck, watching_spec

_PACKAGE = Path(__file__).parents[1]


class Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """The entry of `sys.meta_path` for one release. It comes first, so it hides an installed flash-attn."""

    def __init__(self, release: Release) -> None:
        self.release = release
        self.transformers_check = TransformersCheck(release.major)
        self._modules = {name for name in SOURCES if name.partition(".")[0] in release.packages}
        self._hidden: dict[str, ModuleType] = {}

    def check_not_imported(self) -> None:
        """Raises if the real release is in use."""
        for name in self.release.packages:
            # A namespace package has no file. Importing flash-attn 4 leaves one.
            file = getattr(sys.modules.get(name), "__file__", None)
            if file is not None:
                raise RuntimeError(
                    f"{name} is already imported, from {file}: call patch_flash_attn() before anything "
                    "imports it, or start the program with python -m attention run"
                )

    def install(self) -> None:
        self._hidden = self._unimport()
        sys.meta_path.insert(0, self)
        self.transformers_check.relax()

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        self._unimport()
        sys.modules.update(self._hidden)
        self.transformers_check.restore()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._modules:
            spec = ModuleSpec(name, self, origin=__file__, is_package=is_package(name))
            spec.has_location = True
            return spec
        if name.rpartition(".")[0] not in self._modules:
            return watching_spec(name, path, _relax_transformers)
        if name == VERSION_4:
            return _installed_version_4()
        if _is_importing():  # `importlib.util.find_spec` must get None
            raise ModuleNotFoundError(missing(name), name=name)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _check_not_shadowed()
        names = vars(module)
        for source_name in SOURCES[module.__name__]:
            source = importlib.import_module(f"attention.shim.{source_name}")
            names.update({name: getattr(source, name) for name in source.__all__})
        if module.__name__ in self.release.packages:
            names["__version__"] = self.release.version
        names["__getattr__"] = functools.partial(_absent_attribute, module.__name__)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        context = context or self.Context()
        if context.path != sys.path:  # pip asks about each folder, and must not take ours for installed
            return
        if context.name is None or re.sub(r"[-_.]+", "-", context.name).lower() == self.release.name:
            yield _Distribution(self.release)

    def _unimport(self) -> dict[str, ModuleType]:
        """Takes the modules that have our names out of `sys.modules`, and returns them."""
        return {name: sys.modules.pop(name) for name in self._modules if name in sys.modules}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, release: Release) -> None:
        self._release = release

    def read_text(self, filename: str) -> str | None:
        _, name, version, packages = self._release
        if filename == "METADATA":
            summary = "fused-softmax's stand-in"
            return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n"
        if filename == "top_level.txt":
            return "\n".join(packages)
        return None

    def locate_file(self, path: Any) -> Any:
        return _PACKAGE.parent / path


def installed_finders() -> list[Finder]:
    return [finder for finder in sys.meta_path if isinstance(finder, Finder)]


def _relax_transformers() -> None:
    for finder in installed_finders():
        finder.transformers_check.relax()


def _installed_version_4() -> ModuleSpec | None:
    """Finds flash-attn 4 in the folders that the package would have without the patch."""
    package = PathFinder.find_spec("flash_attn")
    if package is None or package.submodule_search_locations is None:
        return None
    return PathFinder.find_spec(VERSION_4, list(package.submodule_search_locations))


def _check_not_shadowed() -> None:
    """Many models have a file called attention.py, which comes first on `sys.path` if it is by the script."""
    spec = importlib.util.find_spec("attention")
    if spec is not None and spec.origin is not None and not _PACKAGE.samefile(Path(spec.origin).parent):
        raise RuntimeError(f"{spec.origin} hides fused-softmax's package attention: rename it")


def _is_importing() -> bool:
    """Whether an import is what called `Finder.find_spec`, which calls this."""
    caller = sys._getframe(2).f_back  # of importlib's loop over the finders
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


def _absent_attribute(module: str, name: str) -> ModuleType:
    """A module's `__getattr__`. It imports a submodule, and says what replaces any other name.

    `hasattr` needs an AttributeError, whose message `from module import name` would drop. So that statement
    gets an ImportError.
    """
    full_name = f"{module}.{name}"
    if full_name in SOURCES or full_name in sys.modules:
        return importlib.import_module(full_name)
    caller = sys._getframe(1)
    if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
        raise ImportError(missing(full_name), name=module)
    raise AttributeError(missing(full_name))
