"""Python runs this as it starts in each process of the suite, whose path `tests/economies.py` has set."""

import gc

# At Python's threshold of 700, it collects garbage for a fifth of the time that importing TileLang takes.
gc.set_threshold(50_000)
