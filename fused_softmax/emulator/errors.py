class EmulationError(RuntimeError):
    """A kernel did something that is invalid on a GPU, or that the emulator cannot vouch for."""
