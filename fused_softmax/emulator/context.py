"""`emulate`: a GPU that stands in for the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from fused_softmax.emulator.machine import ORDERS, Schedule
from fused_softmax.emulator.program import program_of
from fused_softmax.runtime.spec import Kernel, Spec
from fused_softmax.runtime.targets import Gpu, cpu_stand_in
from fused_softmax.runtime.tuning.tables import winners_for


@dataclass(frozen=True)
class EmulatedGpu(Gpu):
    schedule: Schedule = Schedule()  # noqa: RUF009 (it is frozen)

    def load(self, spec: Spec) -> Kernel:
        return partial(program_of(spec, self.arch).bind, self, self.schedule)


@contextmanager
def emulate(arch: str, *, schedule: str = "forward", seed: int = 0) -> Iterator[None]:
    """Inside this context, calls on CPU tensors are planned for the GPU `arch` and execute its PTX.

    It is for checking, and thousands of times slower than a GPU. A fault raises `EmulationError`.
    `schedule` orders the threads: "forward", "reverse", or "random" from `seed`.
    """
    gpu = EmulatedGpu.named(arch)
    if schedule not in ORDERS:
        raise ValueError(f"schedule must be one of {', '.join(ORDERS)}, not {schedule!r}")
    name = f"emulated {gpu.arch}"
    gpu = replace(gpu, name=name, winners=winners_for(name), schedule=Schedule(schedule, seed))
    token = cpu_stand_in.set(gpu)
    try:
        yield
    finally:
        cpu_stand_in.reset(token)
