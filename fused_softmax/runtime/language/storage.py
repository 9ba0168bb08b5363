"""TileLang's C target has no 16-bit floats, so CPU programs declare integers in their place."""

import tilelang.language as T

from fused_softmax.runtime.language.tracing import Expr

# blocks/cpu/include/storage.h converts them.
_STAND_INS = {
    "bfloat16": "uint16",
    "float16": "int16",
    "bool": "uint8",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
}


def stored_as(dtype: str) -> str:
    """Returns the type that a CPU program declares for a tensor of `dtype`."""
    return _STAND_INS.get(dtype, dtype)


def widened(element: Expr, dtype: str = "float32") -> Expr:
    """Returns an element of a floating-point tensor as `dtype`, on any back end."""
    if str(element.dtype).endswith("int16"):
        element = T.call_pure_extern("float32", "widen_one", element)
    return _through_float32(element, dtype)


def narrowed(value: Expr, declared: str) -> Expr:
    """The inverse of `widened`: returns a value as an element of a tensor of the `declared` type."""
    if str(declared).endswith("int16"):
        return T.call_pure_extern(declared, f"narrow_one<{declared}_t>", T.cast(value, "float32"))
    return _through_float32(value, declared)


def rounded(value: Expr, declared: str) -> Expr:
    """Returns a float32 value with the precision that a tensor of the `declared` type would keep."""
    if declared.endswith("int16"):
        return T.call_pure_extern("float32", f"round_like<{declared}_t>", value)
    return widened(narrowed(value, declared))


def _through_float32(value: Expr, dtype: str) -> Expr:
    """Casts a value. As in PyTorch, there is no direct way between 16 and 64 bits."""
    if str(value.dtype).endswith("float16") or str(dtype).endswith("float16"):
        value = T.cast(value, "float32")
    return T.cast(value, dtype)
