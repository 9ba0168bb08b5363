"""Attention's plans on Hopper, whose kernels are persistent."""
