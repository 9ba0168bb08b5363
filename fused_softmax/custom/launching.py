"""`launch`: runs a kernel that the user has built, on a GPU, in the emulator or on the CPU."""

import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from fused_softmax.checks import check_allocated
from fused_softmax.emulator.context import EmulatedGpu
from fused_softmax.runtime.compiling.records import ProgramOutline
from fused_softmax.runtime.language.requirements import Requirements
from fused_softmax.runtime.launching.binding import load
from fused_softmax.runtime.launching.cuda.arguments import Signature
from fused_softmax.runtime.pytorch.dispatch import plans, remember
from fused_softmax.runtime.spec import Arguments, Launch, OpenMpSchedule, Prebuilt
from fused_softmax.runtime.targets import Cpu, Gpu, Target, target_of

_shapes_only = ContextVar("shapes_only", default=False)  # while PyTorch traces an operation on fake tensors


def launch(kernel: Any, *arguments: Any) -> None:
    """Runs a kernel of your own, on CUDA tensors or on CPU tensors.

    The kernel is compiled on first use. It returns nothing: the kernel writes to the outputs that you pass.

    A GPU kernel runs on its tensors' GPU and the current stream. On CPU tensors it runs in the emulator
    (docs/emulator.md), which is for checking and for small inputs. Outside `emulate`, the first such launch
    warns of that, and the architecture is sm_80, or sm_90a for a kernel that needs it.

    A program that has no `threads=`, thread index, shared memory or fragment needs no GPU. On CPU tensors
    outside `emulate`, it is compiled by g++ and runs natively, and cannot have 16-bit floats. Its grid runs
    in order on one thread, unless it gives `cpu_num_threads` to `tilelang.cpu.language.Kernel`.

    Args:
        kernel: A function decorated with `blocks.kernel` or `T.prim_func`.
        *arguments: A tensor or a number for each of its parameters, in order, the outputs too.

    Raises:
        TypeError: There are too few or too many arguments, or one has the wrong type or dtype.
        ValueError: The tensors are not all on one device; a shape, stride or alignment does not match the
            kernel's signature; or the GPU lacks what the kernel's blocks need.

    Example:
        >>> import tilelang.language as T
        >>> import torch
        >>> import fused_softmax
        >>> from fused_softmax.blocks import kernel
        >>> @kernel
        ... def double(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
        ...     with T.Kernel(1, threads=4):
        ...         y[T.get_thread_binding()] = 2 * x[T.get_thread_binding()]
        >>> y = torch.empty(4)
        >>> with fused_softmax.emulate("sm_80"):
        ...     fused_softmax.launch(double, torch.arange(4.0), y)
        >>> y
        tensor([0., 2., 4., 6.])
    """
    outline, requirements = _inspect(kernel)
    names = [parameter.name for parameter in outline.parameters]
    if len(arguments) != len(names):
        raise TypeError(f"the kernel takes {len(names)} arguments ({', '.join(names)}), not {len(arguments)}")
    if _shapes_only.get():
        return
    devices = {value.device for value in arguments if isinstance(value, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"arguments must have tensors on exactly one device, not on {len(devices)}")
    target = _target_for(devices.pop(), outline, requirements)
    named = dict(zip(names, arguments, strict=True))
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and not value.untyped_storage().nbytes():
            check_allocated(name, value)
    # Binding takes longer than a small kernel. The repr tells 0.0 from -0.0.
    metadata = [(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in arguments]
    key = kernel, target, *metadata
    plan = plans.get(key)
    if plan is None:
        plan = remember(key, _bind(target, kernel, outline, named))
    requirements.check_arguments(named)  # after binding, so that a wrong shape is not blamed on alignment
    plan(named)


@contextmanager
def without_launches() -> Iterator[None]:
    """Makes `launch` do nothing, so that a function of the user's only allocates its results."""
    token = _shapes_only.set(True)
    try:
        yield
    finally:
        _shapes_only.reset(token)


@dataclass(frozen=True)
class _SerialProgram(Prebuilt):
    """A CPU program whose tasks run in order, as TileLang runs them unless it is told otherwise."""

    schedule: ClassVar[OpenMpSchedule] = "serial"


def _target_for(device: torch.device, outline: ProgramOutline, requirements: Requirements) -> Target:
    target = target_of(device)
    if isinstance(target, Cpu) and not outline.needs_gpu:
        return target
    if not isinstance(target, Gpu):
        _warn_of_emulation()
        target = _emulated("sm_80")
        if requirements.hopper or outline.has_clusters or requirements.shared_bytes > target.shared_bytes:
            target = _emulated("sm_90a")
    requirements.check_gpu(target)
    return target


@functools.cache
def _emulated(arch: str) -> Gpu:
    return EmulatedGpu.named(arch)


@functools.cache
def _warn_of_emulation() -> None:
    warnings.warn(
        "launch is running a GPU kernel on CPU tensors, in the emulator. That is for checking and for small "
        "inputs: it is thousands of times slower than a GPU. Move the tensors to a GPU, or launch inside "
        "fused_softmax.emulate(...) to say that you mean it.",
        stacklevel=4,  # the caller of `launch`
    )


def _bind(target: Target, kernel: Any, outline: ProgramOutline, arguments: Arguments) -> Launch:
    if isinstance(target, Gpu):
        return load(target, Prebuilt(kernel))(arguments)
    if "threads" in arguments:
        raise ValueError("a CPU program cannot have a parameter named threads: rename it")
    Signature(outline.parameters).read(arguments)  # a CPU kernel trusts its caller
    spec = _SerialProgram(kernel) if outline.cpu_threads == 1 else Prebuilt(kernel)
    return load(target, spec)({**arguments, "threads": outline.cpu_threads})


@functools.cache
def _inspect(kernel: Any) -> tuple[ProgramOutline, Requirements]:
    """Returns a kernel's outline, and what its blocks need of the GPU and the arguments."""
    from fused_softmax.runtime.compiling.outline import outline_of

    outline = outline_of(kernel)
    names = [parameter.name for parameter in outline.parameters]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"kernel has several parameters named {repeated[0]}: T.prim_func confuses those that share an "
            "annotation object or are assigned to one variable, so decorate it with blocks.kernel"
        )
    return outline, Requirements.of(kernel)
