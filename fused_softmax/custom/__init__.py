"""Runs a kernel that the user has built (`launching.py`), and makes a PyTorch op of it (`operation.py`)."""
