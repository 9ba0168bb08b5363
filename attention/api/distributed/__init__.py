"""Attention over a sequence that is sharded across a process group."""
