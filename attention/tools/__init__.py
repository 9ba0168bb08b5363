"""Attention's part of `python -m fused_softmax compile` and `tune`."""
