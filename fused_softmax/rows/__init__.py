"""Softmax, cross-entropy, reductions and scans: the operations along a tensor's rows."""
