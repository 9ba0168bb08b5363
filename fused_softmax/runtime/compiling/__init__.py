"""From a spec's TileLang program to C++ or CUDA source, and from that to machine code."""
