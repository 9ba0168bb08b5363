"""The emulator's one error."""


class EmulationError(RuntimeError):
    """A kernel did something that is invalid on a GPU, or that the emulator cannot vouch for.

    A launch inside `emulate` raises it for a race, a deadlock, an access that is out of bounds or misaligned,
    a read of uninitialised shared memory, or a launch that the driver would reject. For a fault in a running
    kernel, the message names the block, the thread and the line of the kernel's Python source. A message that
    starts with "unsupported" is about a limit of the emulator, and the kernel may well be right.

    Example:
        Around the launch of a kernel of your own:

            with fused_softmax.emulate("sm_80"):
                try:
                    fused_softmax.launch(kernel, x, out)
                except fused_softmax.EmulationError as error:
                    print(error)
    """
