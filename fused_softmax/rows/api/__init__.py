"""The public functions, which validate their arguments."""
