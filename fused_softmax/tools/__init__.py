"""The commands `info`, `check`, `compile` and `tune`. A user's call imports none of this."""
