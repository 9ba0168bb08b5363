"""A user's `score_mod` and `mask_mod`, traced into programs that the kernels evaluate."""
