"""What the mma.sync and Hopper kernels share, and the small kernels that run before and after both."""
