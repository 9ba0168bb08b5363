"""Binds a compiled kernel to a call's arguments, and launches it."""
