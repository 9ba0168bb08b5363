"""Attention's plans on the CPU."""
