"""`fuse_rows`: from a PyTorch function to a call of one row kernel.

function.py   the decorator, with calls.py for its arguments and results
recorder.py   traces the function into a program, with operations.py for what is not elementwise
axes.py       finds which dimension of each tensor is the columns
trace.py      runs a finished trace on real tensors
replay.py     checks cheaply that a call would give an earlier trace
dynamo.py     gets the function to the recorder under `torch.compile`
"""
