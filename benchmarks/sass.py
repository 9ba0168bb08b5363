"""Compiles a kernel as for a real GPU, and reads its registers, spills, loads and main loop."""

import functools
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.iterations import fast_path
from benchmarks.listing import Listing
from fused_softmax.emulator.program import Program
from fused_softmax.runtime.compiling import cuda_code, nvrtc
from fused_softmax.runtime.launching.cuda.host import HostProgram
from fused_softmax.runtime.spec import Spec
from fused_softmax.runtime.targets import Gpu

_PROCESSOR_REGISTERS = 2**16
_RESERVED_SHARED = 1024


@dataclass(frozen=True)
class Assembly:
    ptx: str
    log: str
    threads: int
    shared_bytes: int
    listing: Listing
    # The innermost loop with MMAs and exponentials, less its path for huge scores; else the whole kernel.
    main_loop: list[str]

    @property
    def opcodes(self) -> list[str]:
        return [each.opcode for each in self.listing.instructions]

    @property
    def registers(self) -> int:
        return self._logged(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        """The bytes of spills or of stack: an array in local memory costs as much as a spill."""
        return max(self._logged(r"(\d+) bytes spill stores"), self._logged(r"(\d+) bytes stack frame"))

    @property
    def complaints(self) -> list[str]:
        return re.findall(r".*(?:Performance Loss|serialized|setmaxnreg|warning).*", self.log)

    @property
    def loads(self) -> Counter[str]:
        """The main loop's global loads, by width in bytes, and every "TMA" load of the kernel."""
        widths = Counter(
            str(access_bytes(opcode))
            for opcode in self.main_loop
            if opcode.startswith("LDG") and "DEPBAR" not in opcode
        )
        return widths + Counter("TMA" for opcode in self.opcodes if opcode.startswith("UTMALDG"))

    @property
    def mix(self) -> Counter[str]:
        return Counter(opcode.partition(".")[0] for opcode in self.main_loop)

    def _logged(self, pattern: str) -> int:
        return int(re.findall(pattern, self.log)[0])


@functools.cache
def assemble(spec: Spec, arch: str) -> Assembly:
    translated = cuda_code.translation(spec, arch)
    compiled = nvrtc.compile_cuda(translated.source, arch, [*translated.flags, "--ptxas-options=-v"])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.cubin)
        listing = Listing.of(Path(file.name))
    loops = listing.main_loops()
    path = fast_path(listing, loops[0]) if loops else listing.flow()
    loop = [listing.instructions[at].opcode for at in sorted(path)]
    ptx = compiled.ptx.decode()
    program = Program(HostProgram(translated), ptx)
    return Assembly(ptx, compiled.log, *program.block_needs(), listing, loop)


def resident_blocks(registers: int, threads: int, shared_bytes: int, gpu: Gpu) -> int:
    """How many blocks fit an SM at once. `registers` are a thread's."""
    by_registers = _PROCESSOR_REGISTERS // ((registers + -registers % 8) * threads)
    by_shared = (gpu.shared_bytes + _RESERVED_SHARED) // (shared_bytes + _RESERVED_SHARED)
    max_threads = 2048 if gpu.shared_bytes > 100 * 1024 else 1536  # on an SM: consumer GPUs hold fewer
    return min(by_registers, by_shared, max_threads // threads)


def access_bytes(opcode: str) -> int:
    bits = re.findall(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(bits[0]) // 8 if bits else 4
