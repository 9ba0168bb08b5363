"""Launches kernels on a GPU. The emulator shares all but the driver."""
