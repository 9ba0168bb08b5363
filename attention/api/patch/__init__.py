"""`patch_pytorch`: our kernels in place of the CPU and CUDA kernels of PyTorch's own operations.

Only the last step of PyTorch's dispatch is replaced. Everything before it stays PyTorch's: validation, the
choice of an attention back end, autocast, autograd and what it saves, transforms, fake tensors and tracing.
A replacement returns what the kernel that it replaces would, in the same layout. So either one's backward
pass can follow the other's forward pass, and a checkpoint may be recomputed by either.
"""
