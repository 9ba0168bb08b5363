"""TileLang's C target has no 16-bit floats, so CPU programs declare integers in their place."""

import tilelang.language as T

from fused_softmax.runtime.tracing import Expr

_STAND_INS = {"bfloat16": "uint16", "float16": "int16", "bool": "uint8"}  # see include/storage.h


def stored_as(dtype: str) -> str:
    """The type that a CPU program declares for a tensor of `dtype`."""
    return _STAND_INS.get(dtype, dtype)


def widened(element: Expr) -> Expr:
    """An element of a floating-point tensor as float32, on any back end."""
    if str(element.dtype).endswith("int16"):
        return T.call_pure_extern("float32", "widen_one", element)
    return T.cast(element, "float32")


def narrowed(value: Expr, declared: str) -> Expr:
    """The inverse of `widened`."""
    if str(declared).endswith("int16"):
        return T.call_pure_extern(declared, f"narrow_one<{declared}_t>", value)
    return T.cast(value, declared)
