"""Traces a user's PyTorch function into primitive steps, and emits those in a kernel.

Attention's mods and `fuse_rows` share all that is elementwise. Each adds its own inputs and operations.

    recorder.py, rewrites.py   record a function's ATen operations as the primitives of steps.py
    hiding.py                  keeps the record from PyTorch's own tracers
    derivatives.py             each primitive's derivatives
    dual.py                    dual numbers, on which those give second derivatives
    evaluator.py               emits steps in TileLang, by the formulas of expressions.py
"""
