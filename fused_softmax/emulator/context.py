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
    """A target whose kernels run in the emulator, on CPU tensors."""

    schedule: Schedule = Schedule()  # noqa: RUF009 (it is frozen)

    def load(self, spec: Spec) -> Kernel:
        return partial(program_of(spec, self.arch).bind, self, self.schedule)


@contextmanager
def emulate(arch: str, *, schedule: str = "forward", seed: int = 0) -> Iterator[None]:
    """Runs the library's GPU kernels on CPU tensors, by executing their PTX.

    Inside this context, a call on CPU tensors is planned and compiled as for the GPU `arch`, and an
    interpreter runs the very PTX that the GPU would get. It is for checking kernels, and is thousands of
    times slower than a GPU. It needs NVRTC and a C++ compiler, and no GPU. It holds for this thread alone.

    Args:
        arch: The GPU's architecture, such as "sm_80" or "sm_90a": any that NVRTC knows, from sm_80.
        schedule: The order in which blocks, warps and lanes run: "forward", "reverse" or "random". A race
            that one order hides may show in another.
        seed: The seed of the "random" order.

    Returns:
        A context manager.

    Raises:
        ValueError: `arch` or `schedule` is none of those.
        EmulationError: A kernel that is launched inside the context has a fault.

    Example:
        >>> import torch, fused_softmax
        >>> x = torch.randn(4, 64)
        >>> with fused_softmax.emulate("sm_80"):
        ...     y = fused_softmax.softmax(x)
        >>> torch.allclose(y, x.softmax(-1))
        True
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
