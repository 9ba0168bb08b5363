"""Row kernels for the CPU, and the tiles that they and CPU attention are made of."""
