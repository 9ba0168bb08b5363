"""The TileLang programs, and in specs.py what they are compiled for."""
