"""Tuning tables: for one kind of device, which candidate kernel won each case. This is a stored format.

    {"version": 1, "device": "NVIDIA H100 PCIe", "winners": {case: {"candidate": name, "ms": time}}}

Cases and candidates are names that the planners give out, so a table cannot describe a kernel of its own.
"""

import json
import os
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

from filelock import FileLock
from platformdirs import user_data_dir

VERSION = 1
Winners = frozenset[tuple[str, str]]  # (case, candidate)


class TableError(ValueError):
    pass


def tables_directory() -> Path:
    return Path(os.environ.get("FUSED_SOFTMAX_TUNING") or user_data_dir("fused-softmax"))


def table_path(device: str) -> Path:
    return tables_directory() / f"{quote_plus(device)}.json"


def read_table(device: str) -> dict[str, Any]:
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
    """A table only adds speed, so a damaged one stops no call."""
    try:
        return frozenset((case, entry["candidate"]) for case, entry in read_table(device)["winners"].items())
    except TableError as error:
        warnings.warn(f"{error}. Until then, the default kernels run", stacklevel=2)
        return frozenset()


def store_winner(device: str, case: str, winner: tuple[str, float] | None) -> None:
    """Takes the candidate and its milliseconds, or None to forget the case. Other cases stay as they are."""
    path = table_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        table, partial = read_table(device), path.with_suffix(".partial")
        table["winners"].pop(case, None)
        if winner:
            table["winners"][case] = {"candidate": winner[0], "ms": winner[1]}
        partial.write_text(json.dumps(table, indent=1, sort_keys=True))
        partial.replace(path)
