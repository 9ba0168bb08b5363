"""The TileLang programs of the row operations."""
