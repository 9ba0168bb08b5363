"""Attention kernels for the CPU."""
