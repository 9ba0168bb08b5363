"""A workload: our call and that of each peer, a competing library, timed on the same values."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from benchmarks.memory import peak_bytes
from fused_softmax import emulate
from fused_softmax.reference import relative_error
from fused_softmax.tools.timing import median_seconds

Call = Callable[[], Tensor]
Size = TypeVar("Size")
OURS, PYTORCH = "ours", "PyTorch"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    rehearses: bool = False  # the GPU's workloads, tiny, under the emulator

    @property
    def on_gpu(self) -> bool:
        return self.rehearses or self.device.type == "cuda"

    def active(self) -> AbstractContextManager[object]:
        if self.rehearses:
            return emulate("sm_90a")
        return torch.cuda.device(self.device) if self.on_gpu else nullcontext()

    def sized(self, cpu: Size, gpu: Size, tiny: Size) -> Size:
        if self.rehearses:
            return tiny
        return gpu if self.on_gpu else cpu

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Workload:
    """The calls to compare, and the fewest `flops` or `bytes` that the work needs, whichever limits it."""

    ours: Call
    peers: dict[str, Call]
    exact: Call | None = None  # the reference, where PyTorch's own result is too inaccurate to be one
    flops: float = 0
    bytes: float = 0
    rounds: int = 11
    compared: Callable[[Tensor], Tensor] = lambda result: result  # what must agree between the sides
    reports_memory: bool = False
    yardsticks: dict[str, Call] = field(default_factory=dict)  # other work, which is timed but not compared

    def measure(self, setting: Setting) -> dict[str, Any]:
        """Checks and times each call. A peer that is missing, fails or is wrong gets a reason instead."""
        expected = self.compared((self.exact or self.peers[PYTORCH])())
        calls = {OURS: self.ours} | self.peers
        sides, untimed = check_sides(calls, expected, setting.dtype, self.compared)
        sides |= self.yardsticks
        seconds = median_seconds(
            list(sides.values()), setting.device, 1 if setting.rehearses else self.rounds
        )
        times = {name: each * 1e3 for name, each in zip(sides, seconds, strict=True)}
        peaks = {}
        if self.reports_memory:
            peaks = {name: peak_bytes(call, setting.device) / 2**20 for name, call in sides.items()}
        return {"ms": times, "peak_mib": peaks, "untimed": untimed, "flops": self.flops, "bytes": self.bytes}


class Measurable(Protocol):
    """A `Workload`, or other work that is measured in a way of its own."""

    @property
    def ours(self) -> Call: ...

    def measure(self, setting: Setting) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Entry:
    """A named workload, built on demand so that only one holds memory at a time."""

    name: str
    size: str
    build: Callable[[], Measurable]


def check_sides(
    calls: Mapping[str, Call],
    expected: Tensor,
    dtype: torch.dtype,
    compared: Callable[[Tensor], Tensor] = lambda result: result,
) -> tuple[dict[str, Call], dict[str, str]]:
    """Returns the calls that give `expected`, and why each other peer does not. Ours must give it."""
    tolerance = torch.finfo(dtype).eps ** 0.5
    if _error(compared(calls[OURS]()), expected) > tolerance:
        raise ArithmeticError("our result is wrong, so its time would mean nothing")
    passed = {OURS: calls[OURS]}
    untimed = {}
    for name, call in calls.items():
        if name == OURS:
            continue
        try:
            if _error(compared(call()), expected) > tolerance and name != PYTORCH:
                raise ArithmeticError("its result is wrong")
            passed[name] = call
        except Exception as error:
            untimed[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return passed, untimed


def gradient(function: Callable[..., Tensor], dout: Tensor, *inputs: Tensor) -> Tensor:
    """Computes the gradient of every input, and returns the first."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, dout)[0]


def compiled(function: Callable[..., Any]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or PyTorch would stop compiling after a few shapes
    return torch.compile(function, dynamic=False)


def _error(actual: Tensor, expected: Tensor) -> float:
    """The relative error on a million evenly spaced elements. Copying all to the host would be too slow."""
    step = expected.numel() // 2**20 | 1
    return relative_error(actual.flatten()[::step], expected.flatten()[::step])
