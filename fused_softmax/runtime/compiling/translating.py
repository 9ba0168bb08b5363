"""Runs a translator on a spec, unless the disk cache has the result.

A translation is named by the spec's choices and by the code that could change it. So an edit retranslates
only the kernels that depend on the edited module, and a comment or a docstring retranslates none. The
exception is one that moves a macro's statements: a GPU kernel's `#line` directives must follow them.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from fused_softmax.runtime.cache.dependencies import Dependencies, dependencies_of, is_edited_since_import
from fused_softmax.runtime.cache.digests import digest
from fused_softmax.runtime.cache.disk import cached_entry
from fused_softmax.runtime.compiling.records import from_json, to_json
from fused_softmax.runtime.spec import Spec, import_with_tilelang

# The version that pyproject.toml pins. Asking the installed package would slow a warm first call.
TILELANG_VERSION = "0.1.16"


class Translator(NamedTuple):
    """A module with a function `translate(spec, *options)`, which returns a `Record`."""

    module: str
    cites_lines: bool  # its output names the program's source lines


CPU_TRANSLATOR = Translator("fused_softmax.runtime.compiling.cpu_source", cites_lines=False)
CUDA_TRANSLATOR = Translator("fused_softmax.runtime.compiling.cuda_source", cites_lines=True)


def translated(spec: Spec, translator: Translator, *options: str) -> Any:
    """Returns the translator's record for the spec. Only a miss in the cache imports TileLang."""

    def translate() -> bytes:
        return to_json(import_with_tilelang(translator.module).translate(spec, *options))

    def ran_the_hashed_code() -> bool:
        return not any(map(is_edited_since_import, dependencies(spec, translator).modules))

    name = f"{digest(identity(spec, translator), options)}.json"
    return from_json(cached_entry(name, translate, may_keep=ran_the_hashed_code).content)


def identity(spec: Spec, translator: Translator) -> str:
    """Returns a digest that changes whenever the spec's translation could."""
    found = dependencies(spec, translator)
    lines = found.macro_lines if translator.cites_lines else None
    return digest(spec.serialized(), spec.program_modules(), found.code, lines, TILELANG_VERSION)


def dependencies(spec: Spec, translator: Translator) -> Dependencies:
    """Returns the modules of the spec's program, classes and translator, and all that those import."""
    roots = frozenset({translator.module, *spec.program_modules()})
    packages = frozenset(root.partition(".")[0] for root in roots)
    return dependencies_of(roots.union(_class_modules(spec)), packages)


def _class_modules(value: object) -> Iterator[str]:
    """Yields the modules that define the value's class and those of its parts, whose methods may run."""
    for kind in type(value).__mro__:
        if kind.__module__ != "builtins":
            yield kind.__module__
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _class_modules(getattr(value, field.name))
    elif isinstance(value, tuple | frozenset):
        for part in value:
            yield from _class_modules(part)
