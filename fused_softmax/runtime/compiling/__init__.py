"""From a spec's TileLang program to C++ or CUDA source, and from that to machine code.

- `cpu_code.py` and `cuda_code.py` are the way in. They return a kernel's code at each stage, from the cache.
- `translating.py` names a translation in the cache, and `records.py` has the types that one is made of.
- `cpu_source.py` and `cuda_source.py` are the translators, over `lowering.py`. The first prints its C++ with
  `cpp_expressions.py` and `cpp_writer.py`. Only a translator imports TileLang, after `tilelang_setup.py`.
- `outline.py` tells `launch` a user's program's parameters, and whether it needs a GPU.
- `cxx.py` runs g++, and `nvrtc.py` runs NVRTC.
"""
