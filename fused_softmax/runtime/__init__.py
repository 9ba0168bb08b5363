"""Compiles, caches and launches TileLang programs. TileLang itself is imported only to compile.

Imports go down this list, which `lint-imports` checks:

- `pytorch/` makes plans into PyTorch ops. `language/` has what programs use beyond TileLang's language.
- `targets/` describes the machines, and says which one serves a tensor.
- `launching/` loads a kernel and runs it. `tuning/` stores which kernels are the fastest on a device.
- `compiling/` turns a spec into source code, and that into machine code.
- `spec.py` describes a kernel that is not built yet. `cache/` keeps generated code on disk.
"""
