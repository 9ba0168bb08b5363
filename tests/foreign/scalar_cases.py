"""Scalar instructions: the same C++ through NVRTC and the emulator, and through g++ and this processor.

NVIDIA's headers bring both a GPU's and a host's code for the 16-bit and 8-bit floats.
"""

import ctypes
import itertools
import math
from functools import partial
from pathlib import Path

import torch

from fused_softmax.runtime.compiling.cxx import build_library
from tests.foreign.cuda_launch import compile_to_ptx, include_flags, launch

_FOLDER = Path(__file__).parent
_C_TYPES = {torch.int64: "i64", torch.float32: "float", torch.float64: "double"}
_RELATIONS = ("<", "<=", ">", ">=", "==", "!=")
_THREADS = 32


def _integer_expressions():
    for kind in ("i16", "u16", "i32", "u32", "i64", "u64"):
        a, b, c = (f"{kind}({name})" for name in "abc")
        bits = int(kind[1:])
        yield from (f"{kind}({a} {op} {b})" for op in "+-*&|^")
        for relation in _RELATIONS:
            yield from (f"{a} {relation} {b}", f"{a} {relation} {b} ? a : c")
        yield from (f"{b} > 0 ? {a} {op} {b} : 0" for op in "/%")
        yield from (f"{kind}({a} {shift} (b & {bits - 1}))" for shift in ("<<", ">>"))
        yield from (f"{kind}({op}{a})" for op in "-~")
        yield from (
            f"{a} < {b} ? {a} : {b}",
            f"{a} > {b} ? {a} : {b}",
            f"{a} / 7",
            f"{kind}({a} * {b} + {c})",
        )
    yield from (f"(a < b) {op} (b < c) ? a : 7" for op in "|&^")
    yield from ("i16(a) > 0 ? b : c", "i64(i32(a)) * i32(b) + c")
    yield from ("countl_zero(u32(a))", "byteswap(u32(a))", "rotl(u32(a), int(b & 31))", "u32(a) >> 5 & 0x7f")
    yield "i32(a) % 999 < 0 ? -(i32(a) % 999) : i32(a) % 999"
    # NVRTC makes `bfi` of the first, and `dp2a` of the second, as it does of our kernels' indices.
    yield "i32(u32(a) << 5 | u32(b) & 31)"
    yield "i32(u32(u16(u16(a) / 5)) * (u32(b) >> 27) + u32(u16(u16(c) / 3)) * 72) / 7"
    yield from (f"bits_as<u32>(float({kind}(a)))" for kind in ("i32", "u32", "i64"))
    yield "bits_as<i64>(double(a))"
    # Without NaNs, whose bits differ between machines.
    yield "bits_as<u32>(__nv_cvt_fp8x2_to_halfraw2(u16(a) & 0xfefe, __NV_E4M3))"
    for pair in ("__half2", "__nv_bfloat162"):
        a, b = (f"bits_as<{pair}>(u32({name}) & 0xbbffbbff)" for name in "ab")
        yield f"bits_as<u32>(__hmul2({a}, {b}))"


def _exact_expressions():
    yield from (f"a {op} b" for op in "+-*/")
    for relation in _RELATIONS:
        yield from (f"a {relation} b ? a + b : c", f"!(a {relation} b) ? a / b : c")
        yield f"(a {relation} b) | (a {relation} c) ? a : b"
        yield f"!(a {relation} b) & !(a {relation} c) ? a : b"
    yield from (f"{name}(a)" for name in ("-", "fabs", "sqrt", "floor", "ceil", "trunc", "rint"))
    yield from (f"{name}(a, b)" for name in ("fmin", "fmax", "fmod"))
    yield from ("1 / a", "fma(a, b, c)", "a != a ? b : c", "copysign(a, b == b ? b : c * 0 == 0 ? c : a)")
    yield from ("fabs(a) < 1e9f ? i32(a) : 0", "fabs(a) < 1e18f ? i64(a) : 0", "float(double(a) * 0.3)")
    yield from ("__half2float(__float2half_rn(a))", "__bfloat162float(__float2bfloat16_rn(a))")


def _library_expressions():
    """CUDA's math library is built from approximate instructions, directed roundings and bit tricks."""
    yield from (f"{name}(a)" for name in ("exp", "exp2", "expm1", "tanh", "erf", "atan"))
    yield from ("log(fabs(a))", "log2(fabs(a))", "log1p(fabs(a))", "pow(fabs(a), b)")


def _integers():
    edges = [0, 1, -1, 7, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)]
    random = torch.randint(-(2**63), 2**63 - 1, (256, 3)) >> torch.randint(64, (256, 3))
    return _with_pairs_of(edges, random)


def _floats(dtype):
    tiny, largest = torch.finfo(dtype).tiny, torch.finfo(dtype).max
    edges = [0.0, -0.0, 1.0, -2.5, 0.5, 3.5, tiny / 4, -2 * tiny, largest, math.inf, -math.inf, math.nan]
    return _with_pairs_of(edges, torch.randn(256, 3, dtype=dtype) * 4.0 ** torch.randint(-9, 9, (256, 3)))


def _moderate_floats(dtype):
    return _with_pairs_of([0.0, 1.0, -2.5, math.inf, math.nan], 3 * torch.randn(256, 3, dtype=dtype))


def _with_pairs_of(edges, random):
    """Puts every pair of `edges` among the first two operands."""
    pairs = torch.tensor(list(itertools.product(edges, edges)), dtype=random.dtype)
    random[: len(pairs), :2] = pairs
    return random


def compare_compilers(machine, make_expressions, make_operands, flushes=False, ulps=0):
    """With `flushes`, both machines take subnormal numbers for 0, as our attention kernels do."""
    expressions, operands = list(make_expressions()), make_operands()
    source = "\n".join(
        [
            f"#define OPERAND {_C_TYPES[operands.dtype]}",
            f"#define COUNT {len(expressions)}",
            "#define EXPRESSIONS " + " ".join(f"EVALUATE({each})" for each in expressions),
            '#include "scalars.h"',
        ]
    )
    emulated, native = operands.new_zeros(2, len(operands), len(expressions))
    ptx = compile_to_ptx(source, f"-I{_FOLDER}", f"--ftz={str(flushes).lower()}")
    launch(machine, ptx, "apply", (operands, emulated), _THREADS, len(operands) // _THREADS)
    library = build_library(source, _FOLDER, ["-fwrapv", "-ffp-contract=off", *include_flags()])
    library.apply(*(ctypes.c_void_p(x.data_ptr()) for x in (operands, native)), len(operands), flushes)

    agree = (emulated == native) | (emulated.isnan() & native.isnan())
    if flushes:  # this processor's negation, minimum and the like only move bits
        agree |= (emulated == 0) & (native.abs() < torch.finfo(native.dtype).tiny)
    if ulps:
        agree |= torch.isclose(emulated, native, rtol=ulps * torch.finfo(native.dtype).eps, atol=0)
    wrong = {
        expressions[column]: (
            operands[row].tolist(),
            emulated[row, column].item(),
            native[row, column].item(),
        )
        for row, column in (~agree).nonzero().tolist()
    }
    assert not wrong, f"the operands, the emulator's result and the processor's: {wrong}"


def _cases():
    yield (
        "integers",
        partial(compare_compilers, make_expressions=_integer_expressions, make_operands=_integers),
    )
    for name, dtype, flushes in [
        ("float32", torch.float32, False),
        ("float32-ftz", torch.float32, True),
        ("float64", torch.float64, False),
    ]:
        compare = partial(compare_compilers, flushes=flushes)
        exact, library = partial(_floats, dtype), partial(_moderate_floats, dtype)
        yield name, partial(compare, make_expressions=_exact_expressions, make_operands=exact)
        yield (
            f"{name}-library",
            partial(compare, make_expressions=_library_expressions, make_operands=library, ulps=4),
        )


CASES = dict(_cases())
