"""The commands `info`, `compile` and `tune`. A user's call imports none of this."""
