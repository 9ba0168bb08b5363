"""Executes the PTX that a GPU would get, on CPU tensors. See docs/emulator.md.

- `context.py` has `emulate`, and `program.py` runs a program's launches, which `driver.py` checks.
- `ptx.py` parses a kernel, with `calls.py`, `opcodes.py` and `registers.py`.
- `machine.py` hands that to the interpreter, which is the C++ in `native/`.
"""
