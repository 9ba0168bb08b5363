"""`emulate`: a GPU that stands in for the CPU."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from fused_softmax.emulator.host import HostProgram
from fused_softmax.emulator.machine import ORDERS, Schedule
from fused_softmax.runtime.cache import cached_json, digest
from fused_softmax.runtime.spec import Kernel, Spec, bind_in_order
from fused_softmax.runtime.tables import winners_for
from fused_softmax.runtime.targets import Gpu, cpu_stand_in


@dataclass(frozen=True)
class EmulatedGpu(Gpu):
    schedule: Schedule = Schedule()  # noqa: RUF009 (it is frozen)

    def load(self, spec: Spec) -> Kernel:
        host = _host_program(spec, self.arch)
        names = [parameter["name"] for parameter in host.parameters]
        return functools.partial(bind_in_order, names, functools.partial(host.run, self, self.schedule))


@contextmanager
def emulate(arch: str, *, schedule: str = "forward", seed: int = 0) -> Iterator[None]:
    """Inside this context, calls on CPU tensors are planned for the GPU `arch` and execute its PTX.

    It is for checking, and thousands of times slower than a GPU. A fault raises `EmulationError`.
    `schedule` orders the threads: "forward", "reverse", or "random" from `seed`.
    """
    gpu = EmulatedGpu.named(arch)
    if schedule not in ORDERS:
        raise ValueError(f"schedule must be one of {', '.join(ORDERS)}, not {schedule!r}")
    name = f"emulated {arch}"
    gpu = replace(gpu, name=name, winners=winners_for(name), schedule=Schedule(schedule, seed))
    token = cpu_stand_in.set(gpu)
    try:
        yield
    finally:
        cpu_stand_in.reset(token)


def translation(spec: Spec, arch: str) -> dict[str, Any]:
    from fused_softmax.emulator.translate import translate
    from fused_softmax.runtime.lowering import toolchain

    return cached_json(digest(spec.identity(), arch, toolchain()), lambda: translate(spec.build(), arch))


@functools.cache
def _host_program(spec: Spec, arch: str) -> HostProgram:
    return HostProgram(translation(spec, arch))
