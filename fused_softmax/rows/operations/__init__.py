"""The descriptors of the row operations, and of their operands and options."""
