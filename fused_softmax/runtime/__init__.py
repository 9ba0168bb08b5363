"""Compiles, caches and launches TileLang programs. TileLang itself is imported only to compile."""
