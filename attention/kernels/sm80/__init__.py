"""Attention kernels for any GPU from sm_80 on, with mma.sync. The Hopper kernels share some of them."""
