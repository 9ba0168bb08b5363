"""Chooses a row kernel's strategy and tile from shapes and strides alone."""
