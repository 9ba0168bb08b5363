"""What the custom ops do: fit tensors to the planned kernels, allocate results, and run them."""
