"""`patch_loss`: a transformers model runs its own loss code on logits that are never computed whole.

handle.py    the public function, and the handle that undoes it
forward.py   the wrappers of the model's forward and of its head's, which make the head's result lazy
lazy.py      `LazyLogits`, the tensor that has no memory
rules.py     the operations that keep it lazy, and those that reduce it a block at a time
hooks.py     gradient hooks on it, which run but get no gradient
formula.py   what the tensor stands for: a linear layer, a scale and a cap
"""
