"""The disk cache of generated code.

- `disk.py` reads, writes and evicts entries.
- `digests.py` hashes an entry's inputs into its name.
- `dependencies.py` finds the modules that a kernel depends on, and hashes their code.
- `modules.py` reads one module's imports and code from its source.
"""
