"""Makes transformers' checks for flash-attn pass under the patch. They ask for a GPU, which we do not need.

Python runs this file as it starts, so it imports only the standard library, and waits for the program to
import transformers. Remote code often needs an old transformers, so any of these names may be missing.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_CHECKS_MODULE = "transformers.utils.import_utils"
_LOADING_MODULE = "transformers.modeling_flash_attention_utils"


class TransformersCheck:
    """Replaces `is_flash_attn_2_available`, or version 3's, throughout transformers, and puts it back."""

    def __init__(self, major: int) -> None:
        self._major = major
        self._name = f"is_flash_attn_{major}_available"
        self._original: Callable[..., bool] | None = None
        self._requirements: dict[str, Any] | None = None  # the original entry of transformers' table

    def relax(self) -> None:
        """Changes those of the two modules that are imported and still unchanged."""
        if self._original is None:
            self._original = _names_in(_CHECKS_MODULE).get(self._name)
            self._forget_answers()
            self._rebind(_is_available)

        table = _table_of_requirements()
        if self._requirements is None and self._major in table:
            requirements = self._requirements = table[self._major]
            table[self._major] = requirements | {
                "general_availability_check": _is_available,
                "supported_devices": (*requirements["supported_devices"], (_is_available, "cpu")),
            }

    def restore(self) -> None:
        self._rebind(self._original)
        if self._requirements is not None:
            original = {"general_availability_check": self._original}  # a table made under the patch has ours
            _table_of_requirements()[self._major] = self._requirements | original
        self._forget_answers()

    def _rebind(self, check: Callable[..., bool] | None) -> None:
        """Sets the check in each module of transformers that has imported it."""
        for module in list(sys.modules):
            if module.partition(".")[0] == "transformers" and self._name in _names_in(module):
                _names_in(module)[self._name] = check

    def _forget_answers(self) -> None:
        """Drops what transformers has found out about flash-attn, and the functions that it has imported."""
        for name in ("_package_distribution_mapping", "is_flash_attn_greater_or_equal", self._name):
            function = _names_in(_CHECKS_MODULE).get(name)
            if function is not None and hasattr(function, "cache_clear"):
                function.cache_clear()
        loading = _names_in(_LOADING_MODULE)
        if "_loaded_implementation" in loading:
            loading["_loaded_implementation"] = None


def watching_spec(name: str, path: Sequence[str] | None, notify: Callable[[], None]) -> ModuleSpec | None:
    """For a module that `relax` changes, returns a spec that calls `notify` once the module has run."""
    if name not in (_CHECKS_MODULE, _LOADING_MODULE):
        return None
    spec = PathFinder.find_spec(name, path)
    if spec is not None and isinstance(spec.loader, SourceFileLoader):
        spec.loader = _NotifyingLoader(name, spec.loader.path, notify)
    return spec


class _NotifyingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, notify: Callable[[], None]) -> None:
        super().__init__(name, path)
        self._notify = notify

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._notify()


def _is_available(kernels_fallback_ok: bool = False) -> bool:
    return True


def _names_in(module: str) -> dict[str, Any]:
    """Returns a module's globals, without the imports that an attribute of a lazy module would start."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _table_of_requirements() -> dict[int, dict[str, Any]]:
    return _names_in(_LOADING_MODULE).get("FLASH_ATTENTION_COMPATIBILITY_MATRIX", {})
