"""What ptxas made of a kernel."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import networkx

from fused_softmax.emulator.context import translation
from fused_softmax.emulator.host import HostProgram
from fused_softmax.runtime.lowering import find_nvcc
from fused_softmax.runtime.spec import Spec

_WORK = (("HGMMA", "HMMA"), "MUFU.EX2")
_STATEMENT = re.compile(
    r"^(?:(?P<label>\.L\w+):|\s+/\*\w+\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[\w.]+)(?P<rest>[^;]*);)", re.M
)


@dataclass(frozen=True)
class Assembly:
    ptx: str
    log: str
    threads: int
    shared_bytes: int
    opcodes: list[str]
    main_loop: list[str]  # the innermost loop with products and exponentials, or else the whole kernel

    @property
    def registers(self) -> int:
        return self._logged(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        """An array in local memory costs the same."""
        return max(self._logged(r"(\d+) bytes spill stores"), self._logged(r"(\d+) bytes stack frame"))

    @property
    def complaints(self) -> list[str]:
        return re.findall(r".*(?:Performance Loss|serialized|setmaxnreg|warning).*", self.log)

    @property
    def loads(self) -> Counter[str]:
        """The main loop's global loads, by their bytes or "TMA". A producer warp's count too."""
        widths = Counter(
            _width(opcode) for opcode in self.main_loop if opcode.startswith("LDG") and "DEPBAR" not in opcode
        )
        return widths + Counter("TMA" for opcode in self.opcodes if opcode.startswith("UTMALDG"))

    @property
    def mix(self) -> Counter[str]:
        return Counter(opcode.partition(".")[0] for opcode in self.main_loop)

    def _logged(self, pattern: str) -> int:
        return int(re.findall(pattern, self.log)[0])


def assemble(spec: Spec, arch: str) -> Assembly:
    translated = translation(spec, arch)
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: object) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                list(map(str, command)), cwd=folder, capture_output=True, text=True, check=True
            )

        Path(folder, "kernel.ptx").write_text(translated["ptx"])
        ptxas = Path(find_nvcc()).with_name("ptxas")
        log = run(ptxas, "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin").stderr
        statements = list(_STATEMENT.finditer(run(_nvdisasm(), "-c", "kernel.cubin").stdout))
    opcodes = [statement["opcode"] or "" for statement in statements]
    loop = [opcodes[at] for at in sorted(_main_loop(_flow(statements), opcodes)) if opcodes[at]]
    return Assembly(translated["ptx"], log, *HostProgram(translated).block_needs(), opcodes, loop)


def _nvdisasm() -> Path:
    return next(
        Path(file.locate())
        for file in metadata.files("nvidia-cuda-nvdisasm") or ()
        if file.name == "nvdisasm"
    )


def _flow(statements: list[re.Match[str]]) -> networkx.DiGraph:
    labels = {statement["label"]: at for at, statement in enumerate(statements)}
    flow = networkx.DiGraph()
    for at, statement in enumerate(statements[:-1]):
        opcode, rest = statement["opcode"] or "", statement["rest"]
        if opcode.startswith("BRA"):
            flow.add_edge(at, labels[re.findall(r"\.L\w+", rest)[0]])
        if opcode not in ("BRA", "EXIT") or statement["guard"] or "," in rest:
            flow.add_edge(at, at + 1)
    return flow.subgraph(networkx.descendants(flow, 0))


def _main_loop(flow: networkx.DiGraph, opcodes: list[str]) -> set[int]:
    """Taking a loop's first instruction away leaves the loops inside it."""
    for loop in networkx.strongly_connected_components(flow):
        if len(loop) > 1 and all(any(opcodes[at].startswith(kind) for at in loop) for kind in _WORK):
            return _main_loop(flow.subgraph(loop - {min(loop)}), opcodes)
    return set(flow)


def _width(opcode: str) -> str:
    bits = re.findall(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return str(int(bits[0]) // 8 if bits else 4)
