"""Attention's part of `python -m fused_softmax check`, `compile` and `tune`."""
