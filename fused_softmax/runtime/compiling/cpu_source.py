"""Turns the C++ that TileLang generates into a threaded library with one entry point."""

import re
from typing import Any

from tilelang import tvm

from fused_softmax.runtime.compiling.lowering import lower_for_cpu

_LARGEST_ON_STACK = 256  # elements; larger tiles could overflow a thread's stack

_LIBRARY = """\
#include <omp.h>

#include "primitives.h"

__attribute__((noinline)) static {kernel}

extern "C" void entry(const Word* words, void* const* addresses, int threads) {{
  const auto work = [&] {{ {name}({arguments}); }};
  if (threads == 1) return work();  // starting a team of one takes as long as a small kernel
#pragma omp parallel num_threads(threads)
  work();
}}
"""


def generate(func: Any, schedule: str = "dynamic") -> dict[str, Any]:
    """The source, and the words of a call: the scalars, then each tensor's shape and strides."""
    scalars = [parameter for parameter in func.params if parameter not in func.buffer_map]
    tensors = [func.buffer_map[parameter] for parameter in func.params if parameter in func.buffer_map]
    words = [
        *scalars,
        *(word for tensor in tensors for word in (*tensor.shape, *tensor.strides)),
    ]
    is_real = [str(word.dtype).startswith("float") for word in words]
    values = {
        word.name: f"words[{index}].{'real' if is_real[index] else 'integer'}"
        for index, word in enumerate(words)
        if isinstance(word, tvm.tirx.Var)
    }
    values |= {tensor.data.name: f"addresses[{index}]" for index, tensor in enumerate(tensors)}

    # The kernel comes last, after declarations that clash with the templates of the headers.
    kernel = lower_for_cpu(func).kernel_source.rpartition("#endif\n")[2].strip()
    name, _, parameters = kernel.removeprefix("int32_t ").partition(") {")[0].partition("(")
    typed = (parameter.rpartition(" ") for parameter in parameters.split(", "))
    arguments = ", ".join(f"({kind}){values[variable]}" for kind, _, variable in typed)
    _refuse_stale_temporaries(kernel)
    return {
        "source": _LIBRARY.format(kernel=_threaded(kernel, schedule), name=name, arguments=arguments),
        "format": "".join("d" if real else "q" for real in is_real),
        "scalars": [scalar.name for scalar in scalars],
        "tensors": [tensor.name for tensor in tensors],
    }


def _threaded(kernel: str, schedule: str) -> str:
    def declare(array: re.Match[str]) -> str:
        kind, name, size = array.groups()
        if int(size) <= _LARGEST_ON_STACK:
            return f"  alignas(64) {kind} {name}[{size}];"
        return f"  SCRATCH({kind}, {name}, {size});"

    kernel = re.sub(r"^ +(\w+) (\w+)\[(\d+)\];", declare, kernel, flags=re.MULTILINE)

    def share(loop: re.Match[str]) -> str:
        """Threads that claimed very many small tasks one by one would spend their time on the counter."""
        chunk = f", 1 + ({loop[1]}) / (64 * omp_get_num_threads())" * (schedule == "dynamic")
        return f"#pragma omp for schedule({schedule}{chunk}) nowait\n{loop[0]}"

    kernel = re.sub(r"^(?= +for \(int32_t lane(_\d+)? =)", "#pragma omp simd\n", kernel, flags=re.MULTILINE)
    kernel, grids = re.subn(r"^  for \(.*?; \w+ < (.*);", share, kernel, flags=re.MULTILINE)
    if grids != 1:
        raise RuntimeError("a CPU program must be one Kernel with a one-dimensional, run-time grid")
    return kernel


def _refuse_stale_temporaries(kernel: str) -> None:
    """TileLang copies the operands of min and max to temporaries, and reuses those even after a store."""
    for array in re.findall(r"^ +(?:float|double) (\w+)\[\d+\];", kernel, flags=re.MULTILINE):
        if re.search(rf" v_(_\d+)? = .*\b{array}\[", kernel):
            raise RuntimeError(f"T.min or T.max reads the local buffer {array}: use T.Select on the CPU")
