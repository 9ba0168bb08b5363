"""The command line: `python -m attention run`."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from attention.shim import startup
from attention.shim.names import ONLY_VARIABLE, RELEASES

_USAGE = """usage: python -m attention run [--only 2|3] [OPTION ...] (SCRIPT | -m MODULE | -c CODE) [ARG ...]

Runs a Python program, and the Python processes that it starts, under attention.patch_flash_attn().
--only provides that version of flash-attn alone. The rest is what would follow `python`."""

_PROGRAM_OPTIONS = re.compile(r"-[a-zA-Z]*?[cm]|-$")  # what follows one of these is the program's
_OPTIONS_WITH_A_VALUE = ("-W", "-X")
_SKIPS_STARTUP = re.compile(r"-[bBdiOPqRsuvx]*[EIS]")


def _check_options(arguments: Sequence[str]) -> None:
    """Refuses those of Python's options with which it would not run our sitecustomize.py."""
    remaining = iter(arguments)
    for argument in remaining:
        if _SKIPS_STARTUP.match(argument):
            raise SystemExit(f"Python would start without the patch under {argument}: leave it out")
        if argument in _OPTIONS_WITH_A_VALUE:
            next(remaining, None)
        elif not argument.startswith("-") or _PROGRAM_OPTIONS.match(argument):
            return


def run(arguments: Sequence[str]) -> None:
    """Replaces this process with a new Python, so that the program starts exactly as it would without us."""
    only = ""
    if len(arguments) > 1 and arguments[0] == "--only":
        only = arguments[1]
        arguments = arguments[2:]
        if only not in [str(release.major) for release in RELEASES]:
            raise SystemExit(f"--only must be 2 or 3, not {only!r}")
    if not arguments:
        raise SystemExit(_USAGE)
    _check_options(arguments)

    paths = [str(Path(startup.__file__).parent)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), ONLY_VARIABLE: only}
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in (["-h"], ["--help"], ["run", "-h"], ["run", "--help"]):
        print(_USAGE)
    elif arguments[:1] == ["run"]:
        run(arguments[1:])
    else:
        raise SystemExit(_USAGE)


if __name__ == "__main__":
    main()
