"""Executes the PTX that a GPU would get, on CPU tensors. See docs/emulator.md."""
