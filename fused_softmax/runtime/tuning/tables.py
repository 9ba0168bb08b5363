"""Tuning tables: for one kind of device, which candidate kernel won each case. This is a stored format.

    {"version": 1, "device": "NVIDIA H100 PCIe", "winners": {case: {"candidate": name, "ms": time}}}

Cases and candidates are names that the planners give out, so a table cannot describe a kernel of its own.
"""

import json
import os
import warnings
from pathlib import Path
from typing import TypedDict
from urllib.parse import quote_plus

from filelock import FileLock
from platformdirs import user_data_dir

VERSION = 1
Winners = frozenset[tuple[str, str]]  # (case, candidate)


class Winner(TypedDict):
    candidate: str
    ms: float


class Table(TypedDict):
    version: int
    device: str
    winners: dict[str, Winner]  # by case


class TableError(ValueError):
    """A tuning table cannot be read."""


def tables_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_TUNING") or user_data_dir("fused-softmax"))


def table_path(device: str) -> Path:
    return tables_directory() / f"{quote_plus(device)}.json"


def read_table(device: str) -> Table:
    """Returns a device's table, which is empty if it has never been tuned."""
    path = table_path(device)
    try:
        table = json.loads(path.read_bytes())
        if table["version"] != VERSION:
            raise ValueError(f"its version is {table['version']!r}, and this release reads {VERSION}")
        if not all(isinstance(entry["candidate"], str) for entry in table["winners"].values()):
            raise ValueError("a candidate is not a name")
    except FileNotFoundError:
        return {"version": VERSION, "device": device, "winners": {}}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TableError(
            f"the tuning table {path} cannot be read ({error!r}): move it away, and run "
            "`python -m fused_softmax tune`"
        ) from error
    return table


def winners_for(device: str) -> Winners:
    """Returns what a device's table says. It only adds speed, so a damaged one stops no call."""
    try:
        return frozenset((case, entry["candidate"]) for case, entry in read_table(device)["winners"].items())
    except TableError as error:
        warnings.warn(f"{error}. Until then, the default kernels run", stacklevel=2)
        return frozenset()


def store_winner(device: str, case: str, winner: tuple[str, float] | None) -> None:
    """Stores a case's candidate and milliseconds, or with None forgets the case. Other cases stay."""
    path = table_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        table = read_table(device)
        table["winners"].pop(case, None)
        if winner is not None:
            candidate, milliseconds = winner
            table["winners"][case] = Winner(candidate=candidate, ms=milliseconds)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(table, indent=1, sort_keys=True))
        partial.replace(path)
