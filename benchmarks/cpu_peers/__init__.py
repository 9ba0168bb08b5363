"""The other libraries for CPUs, a module for each. A module is imported only in its side's own process."""
