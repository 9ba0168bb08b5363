"""Attention's plans on any GPU, with the mma.sync kernels."""
