"""A cubin's instructions, and the loops among them."""

import functools
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import networkx

_WORK = (("HGMMA", "HMMA"), "MUFU.EX2")
_ATTRIBUTE = "//----- nvinfo"
_STATEMENT = re.compile(
    r"^(?:(?P<label>\.L\w+):|\s+/\*\w+\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<rest>[^;\n]*);)",
    re.M,
)


def nvidia_tool(name: str) -> str:
    """The path of "nvdisasm" or "cuobjdump", which the `codegen` extra installs."""
    files = metadata.files(f"nvidia-cuda-{name}") or ()
    return next(str(file.locate()) for file in files if file.name == name)


class Instruction(NamedTuple):
    opcode: str
    operands: str
    is_guarded: bool


class Loop(NamedTuple):
    """A loop's first instruction and control-flow graph. Instructions are given by their indices."""

    first: int
    flow: networkx.DiGraph


@dataclass(frozen=True)
class Listing:
    text: str  # as nvdisasm prints one kernel

    @classmethod
    def of(cls, cubin: Path, function: str = "") -> "Listing":
        """`function` is the kernel's symbol, if the cubin has several."""
        command = [nvidia_tool("nvdisasm"), str(cubin)]
        if function:
            symbols = subprocess.check_output(["readelf", "--symbols", "--wide", cubin], text=True)
            command += ["-fun", re.findall(rf"(\d+):.* {function}$", symbols, re.MULTILINE)[0]]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if function:  # it prints the attributes of all the kernels anyway
            records = text.split(_ATTRIBUTE)
            text = _ATTRIBUTE.join(x for x in records if "index@(" not in x or f"index@({function})" in x)
        return cls(text)

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        statements = (found for found in _STATEMENT.finditer(self.text) if found["opcode"])
        return [Instruction(found["opcode"], found["rest"], bool(found["guard"])) for found in statements]

    @property
    def registers(self) -> int:
        """The registers per thread, after any setmaxnreg."""
        asked = re.findall(r"USETMAXREG.*?(0x\w+)", self.text)
        return max([self._attribute("REGCOUNT"), *(int(count, 16) for count in asked)])

    @property
    def stack_bytes(self) -> int:
        return self._attribute("FRAME_SIZE")

    def flow(self) -> networkx.DiGraph:
        """The control-flow graph of the instructions."""
        labels = {}
        count = 0
        for found in _STATEMENT.finditer(self.text):
            labels[found["label"]] = count
            if found["opcode"]:
                count += 1
        flow = networkx.DiGraph()
        for at, (opcode, operands, is_guarded) in enumerate(self.instructions):
            if opcode.startswith("BRA"):
                flow.add_edge(at, labels[re.findall(r"\.L\w+", operands)[0]])
            if opcode not in ("BRA", "EXIT") or is_guarded or "," in operands:
                flow.add_edge(at, at + 1)
        return flow.subgraph(at for at in {0, *networkx.descendants(flow, 0)} if at < count)

    def main_loops(self) -> list[Loop]:
        """The innermost loops with MMAs and exponentials, in the order of the code."""
        return sorted(self._loops_in(self.flow()), key=lambda loop: loop.first)

    def _loops_in(self, flow: networkx.DiGraph) -> Iterator[Loop]:
        """The main loops within `flow`. Removing a loop's first instruction exposes those nested in it."""
        for nodes in networkx.strongly_connected_components(flow):
            if all(any(self.instructions[at].opcode.startswith(kind) for at in nodes) for kind in _WORK):
                first = min((at for at in nodes if set(flow.pred[at]) - nodes), default=min(nodes))
                inner = list(self._loops_in(flow.subgraph(nodes - {first}).copy()))
                yield from inner or [Loop(first, flow.subgraph(nodes).copy())]

    def _attribute(self, name: str) -> int:
        """The largest of the kernel's and of its subroutines', such as the slow path of a division."""
        values = re.findall(rf"EIATTR_{name}\n.*?\.word\s+(0x\w+)", self.text, re.DOTALL)
        return max(int(value, 16) for value in values)
