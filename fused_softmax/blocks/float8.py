"""The 8-bit floats e4m3 and e5m2, as their bits. blocks/cpu/include/portable.h reads them on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from fused_softmax.runtime.language.inline_ptx import Registers, asm
from fused_softmax.runtime.language.tracing import Expr, settled


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    largest: int  # the float32 bits of 448, or of 57,344


_FORMATS = {"float8_e4m3fn": _Format(3, 7, 0x43E00000), "float8_e5m2": _Format(2, 15, 0x47600000)}
_FLOAT32_FRACTION_BITS = 23
_FLOAT32_BIAS = 127
_FLOAT32_MAGNITUDE = 0x7FFFFFFF  # every bit but the sign
_FLOAT32_INFINITY = 0x7F800000
_FLOAT8_NAN = 0x7F
_FLOAT8_SIGN = 0x80

# prmt's selectors, with a hex digit for each byte of the result.
_TO_HIGH_BYTES = (0x1404, 0x3424)  # bytes 0 and 1, or 2 and 3, each above a zero byte
_HIGH_HALVES = 0x7632  # of two float32, which are their bfloat16


def saturated(value: Expr, float8: str) -> Expr:
    """Returns the bits of the finite 8-bit float that is nearest to `value`, ties to even. NaN stays NaN."""
    fraction_bits, bias, largest = _FORMATS[float8]
    dropped = _FLOAT32_FRACTION_BITS - fraction_bits
    bits = settled(T.reinterpret(T.cast(value, "float32"), "int32"))
    magnitude = bits & _FLOAT32_MAGNITUDE
    size = settled(T.Select(magnitude < largest, magnitude, largest))

    rebiased = size - ((_FLOAT32_BIAS - bias) << _FLOAT32_FRACTION_BITS)
    is_odd = (size >> dropped) & 1
    normal = (rebiased + (1 << (dropped - 1)) - 1 + is_odd) >> dropped
    # The addition rounds to units of the smallest denormal.
    denormal = T.reinterpret(T.reinterpret(size, "float32") + 2.0 ** (dropped + 1 - bias), "int32") & 0xF
    smallest_normal = (_FLOAT32_BIAS + 1 - bias) << _FLOAT32_FRACTION_BITS
    finite = T.Select(size < smallest_normal, denormal, normal)

    sign = (bits >> 24) & _FLOAT8_SIGN
    return T.Cast("uint8", T.Select(magnitude > _FLOAT32_INFINITY, _FLOAT8_NAN, finite) | sign)


def widen_vectors(moves: Sequence[tuple[Expr, Expr]], float8: str, dtype: str, has_cvt: bool = False) -> None:
    """On a GPU, fills 16 bytes of `dtype` at each (source, target) pair of addresses in shared memory.

    That is exact. `has_cvt` says that the GPU has an instruction for e4m3.
    """
    count = 1 if dtype == "float32" else 2  # the stored words per move
    stored = T.alloc_local((count * len(moves),), "uint32")
    wide = T.alloc_local((4,), "uint32")
    load = "ld.shared.b32 $0, [$1];" if count == 1 else "ld.shared.v2.b32 {$0}, [$1];"
    for number, (source, _) in enumerate(moves):  # first, since no compiler moves a load above a store
        asm(load, Registers(stored, count, count * number, "="), source)
    for number, (_, target) in enumerate(moves):
        pairs = [x for i in range(count) for x in _as_halves(stored[count * number + i], float8, has_cvt)]
        for index, word in enumerate([word for pair in pairs for word in _from_halves(pair, dtype)]):
            T.buffer_store(wide, word, [index])
        asm("st.shared.v4.b32 [$0], {$1};", target, Registers(wide, 4))


def _as_halves(word: Expr, float8: str, has_cvt: bool) -> list[Expr]:
    """Converts the four 8-bit floats in `word` to two pairs of float16."""
    if float8 == "float8_e4m3fn" and has_cvt:
        convert = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $0; cvt.rn.f16x2.e4m3x2 $r, {}; }}"
        return [_word(convert.format(half), word) for half in ("low", "high")]
    pairs = [_word(f"prmt.b32 $r, $0, 0, {selector};", word) for selector in _TO_HIGH_BYTES]
    return pairs if float8 == "float8_e5m2" else list(map(_e4m3_pair, pairs))


def _e4m3_pair(high_bytes: Expr) -> Expr:
    """Converts two e4m3, each in the high byte of a half word, to a pair of float16.

    Multiplying by 256 corrects the exponent, of denormals too. Only a NaN's bits carry when 1 is added.
    """
    size = settled((high_bytes & T.uint32(0x7F007F00)) >> 1)
    is_nan = (size + T.uint32(0x00800080)) & T.uint32(0x40004000)
    scaled = size | is_nan | (high_bytes & T.uint32(0x80008000))
    return _word("mul.f16x2 $r, $0, $1;", scaled, T.uint32(0x5C005C00))


def _from_halves(pair: Expr, dtype: str) -> list[Expr]:
    """Converts a pair of float16 to the one or two words that hold it in `dtype`."""
    if dtype == "float16":
        return [pair]
    convert = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $0; cvt.f32.f16 $r, {}; }}"
    floats = [_word(convert.format(half), pair) for half in ("low", "high")]
    return floats if dtype == "float32" else [_word(f"prmt.b32 $r, $0, $1, {_HIGH_HALVES};", *floats)]


def _word(text: str, *operands: Expr) -> Expr:
    return asm(text, *operands, result="uint32", pure=True)
