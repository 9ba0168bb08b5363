"""What the library adds to TileLang's language. Programs and blocks call these while they are traced.

- `tracing.py` has programs whose parameters are data, variables, and control flow.
- `kernel.py` has GPU programs, and `requirements.py` what `launch` checks before it runs one.
- `inline_ptx.py` has assembly for GPUs, and `storage.py` 16-bit floats for the CPU.
"""
