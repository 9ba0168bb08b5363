"""A folder for PYTHONPATH, where Python finds sitecustomize.py."""
