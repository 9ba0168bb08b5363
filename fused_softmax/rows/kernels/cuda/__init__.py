"""Row kernels for NVIDIA GPUs."""
