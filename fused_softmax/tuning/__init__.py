"""`python -m fused_softmax tune`. Nothing here is imported by a user's call."""
