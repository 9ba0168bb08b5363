"""Attention for Hugging Face transformers, which is imported only by `register_transformers`."""
