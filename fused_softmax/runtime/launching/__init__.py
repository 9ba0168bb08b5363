"""Loads a kernel, binds it to a call's arguments, and launches it.

- `binding.py` is the way in, for planners. `background.py` loads kernels on threads of their own.
- `cpu.py` and `cuda/` run a loaded kernel.
- `pages.py` allocates its results.
"""
