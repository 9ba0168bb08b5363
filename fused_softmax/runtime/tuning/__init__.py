"""Which of a planner's candidate kernels is the fastest on a device. `tables.py` reads and writes that."""
