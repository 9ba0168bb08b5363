"""Runs kernels from other compilers in the emulator, and notes what they execute."""

from dataclasses import dataclass, field

from fused_softmax.emulator.machine import Executable, Schedule
from tests.foreign.forms import form_of


@dataclass
class Machine:
    forms: set[str] = field(default_factory=set)  # of the instructions that a thread has executed

    def launch(self, kernel, geometry, values, tensors, settled=()):
        """`values` are the bytes of each parameter. The kernel may touch the storage of `tensors`."""
        params = bytearray(kernel.params.end)
        for (address, size), value in zip(kernel.params.variables, values, strict=True):
            params[address : address + size] = value[:size].ljust(size, b"\0")
        executable = Executable(kernel)
        regions = [_addresses(tensor) for tensor in tensors]
        executable.run(geometry, bytes(params), regions, Schedule("random"), list(map(_addresses, settled)))
        self.forms |= {form_of(instruction, kernel) for instruction in executable.executed()}


def _addresses(tensor):
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
