"""Row kernels for the CPU."""
