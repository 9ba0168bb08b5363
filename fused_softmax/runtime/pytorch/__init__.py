"""Makes plans into PyTorch ops, with rules for autograd, `vmap` and DTensors."""
