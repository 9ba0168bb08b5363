"""Run each from the checkout, as in `python -m examples.quickstart`."""
