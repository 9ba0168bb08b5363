"""Launches kernels on a GPU. The emulator shares all but the driver.

- `loader.py` loads a cubin and launches its kernels, through `driver.py`.
- `host.py` computes a call's grids and tensor maps. `arguments.py` checks the call and reads its variables,
  and `expressions.py` does the arithmetic.
- `params.py` lays out a launch's parameters for the driver.
"""
