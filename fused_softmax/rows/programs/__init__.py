"""The functions that `fuse_rows` has traced, as data: their steps, their gradients and their passes."""
