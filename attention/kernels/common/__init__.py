"""Code that the CPU and GPU kernels share: parameters, addressing, scoring and tile scheduling."""
