"""The disk cache of generated code."""
