"""Finds the library's modules that a kernel depends on, and hashes their code.

A module depends on what it imports, transitively. The imports are read from the source, because running a
kernel's modules would import TileLang. A package's `__init__` may import everything, so it has its own rules:

- `from package import name` depends on the module that the name comes from, and on no other export.
- Any other use of a package depends on every module in it.
- A module depends on the code of each `__init__` above it, but not on what that imports.

So code that reads a registry must itself import the modules that fill it.

Parsing takes a few tenths of a second. So the answer is itself cached, under a hash of all the source files.
"""

import functools
import hashlib
import importlib.util
import json
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.cache.disk import cached_quietly
from fused_softmax.runtime.cache.modules import Import, Module, parse_module

_IMPORT_TIME = time.time()
_searching = threading.Lock()  # a plan's kernels load side by side, and share most of their files


class Dependencies(NamedTuple):
    """The modules that some roots need. The digests are the same wherever the library is installed."""

    modules: Sequence[str]
    code: str  # a digest of what they do
    macro_lines: str  # a digest of where their TileLang statements are


class _SourceFile:
    """A module's source as this process first read it."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.is_package = path.name == "__init__.py"
        self._content = path.read_bytes()
        self.checksum = hashlib.sha256(self._content).hexdigest()

    @functools.cached_property
    def module(self) -> Module:
        return parse_module(self.name, self._content, self.is_package)


def dependencies_of(roots: frozenset[str], packages: frozenset[str]) -> Dependencies:
    """Returns what the modules `roots` depend on. Modules outside the top-level `packages` are left out."""
    with _searching:
        return _cached_dependencies(roots, packages)


def is_edited_since_import(module: str) -> bool:
    """Whether a module's file has changed under this process, which may be running either version."""
    package = module.partition(".")[0]
    try:
        modified = _files_in(package)[module].path.stat().st_mtime
    except FileNotFoundError:
        return True
    return _IMPORT_TIME < modified <= time.time()  # a time in the future comes from another machine's clock


@functools.cache
def _cached_dependencies(roots: frozenset[str], packages: frozenset[str]) -> Dependencies:
    files = {name: file for package in sorted(packages) for name, file in _files_in(package).items()}
    key = digest(sorted(roots), [(name, file.checksum) for name, file in files.items()])
    stored = cached_quietly(f"{key}.json", lambda: json.dumps(_search(roots, files)).encode())
    return Dependencies(*json.loads(stored))


@functools.cache
def _files_in(package: str) -> dict[str, _SourceFile]:
    """Reads a top-level package's source files. Returns them by module name, in order."""
    found = importlib.util.find_spec(package)
    if found is None or not found.submodule_search_locations:
        raise ModuleNotFoundError(f"a kernel's program must be in a package, and {package!r} is none")
    folder = Path(found.submodule_search_locations[0])
    files = {}
    for path in folder.rglob("*.py"):
        parts = path.parts[len(folder.parts) :]
        name = ".".join((package, *parts)).removesuffix(".py").removesuffix(".__init__")
        files[name] = _SourceFile(name, path)
    return dict(sorted(files.items()))


def _search(roots: frozenset[str], files: dict[str, _SourceFile]) -> Dependencies:
    pending = [Import(root) for root in roots]
    followed: set[Import] = set()
    used_exports = set()
    while pending:
        wanted = pending.pop()
        if wanted in followed:
            continue
        followed.add(wanted)
        export = _export_of(wanted, files)
        if export is not None:
            used_exports.add(repr((wanted, export)))
        pending += _needs(wanted, export, files)

    names = sorted({name for wanted in followed for name in _with_packages(wanted.module) if name in files})
    code = [(name, files[name].module.code) for name in names]
    macro_lines = [(name, files[name].module.macro_lines) for name in names]
    return Dependencies(names, digest(code, sorted(used_exports)), digest(macro_lines))


def _export_of(wanted: Import, files: dict[str, _SourceFile]) -> Import | None:
    """Returns where a package's `__init__` gets the wanted name from, if it only passes it on."""
    if wanted.module not in files or wanted.name is None:
        return None
    return files[wanted.module].module.exports.get(wanted.name)


def _needs(wanted: Import, export: Import | None, files: dict[str, _SourceFile]) -> list[Import]:
    """Returns the imports that one import leads to directly."""
    file = files.get(wanted.module)
    if file is not None and not file.is_package:
        return list(file.module.imports)

    # What is left is a package, a folder without an `__init__`, or not the library's.
    members = [name for name in files if name.startswith(f"{wanted.module}.")]
    submodule = f"{wanted.module}.{wanted.name}"
    needs = [] if export is None else [export]
    if any(name == submodule or name.startswith(f"{submodule}.") for name in members):
        needs.append(Import(submodule))
    if needs:
        return needs
    if file is not None:
        needs += file.module.imports
        needs += [Import(wanted.module, name) for name in file.module.exports]
    return needs + [Import(name) for name in members]


def _with_packages(module: str) -> list[str]:
    """Returns ["a", "a.b", "a.b.c"] for "a.b.c"."""
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
