"""The emulator's one error."""


class EmulationError(RuntimeError):
    """A kernel did something that is invalid on a GPU, or that the emulator cannot vouch for.

    A launch inside `emulate` raises it for a race, a deadlock, an access that is out of bounds or misaligned,
    a read of uninitialised shared memory, or a launch that the driver would reject. For a fault in a running
    kernel, the message names the block, the thread and the line of the kernel's Python source. A message that
    starts with "unsupported" is about a limit of the emulator, and the kernel may well be right.

    Example:
        >>> import tilelang.language as T
        >>> import torch
        >>> from fused_softmax import emulate, launch
        >>> from fused_softmax.blocks import kernel
        >>> @kernel
        ... def overrun(x: T.Tensor((4,), "float32")):
        ...     with T.Kernel(1, threads=8):
        ...         x[T.get_thread_binding()] = 1
        >>> with emulate("sm_80"):
        ...     launch(overrun, torch.empty(4))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fused_softmax.emulator.errors.EmulationError: ...out-of-bounds access...
    """
