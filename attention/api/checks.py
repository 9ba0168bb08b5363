"""Checks of attention's arguments that need no look at their values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attention.descriptors import Dimension, Number, OptionalTensor
from attention.options import CU_SEQLENS_Q, DTYPES, MAX_LENGTH, UNBOUNDED, Lengths
from attention.problem import FLOAT8, MAX_HEAD_DIM, MAX_VALUE_DIM, batch_size
from fused_softmax.checks import (
    as_flag,
    as_python,
    check_device,
    check_dtype,
    check_integer,
    check_number,
    check_tensor,
)
from fused_softmax.scalar_tensors import read_scalar

DENSE = ("batch", "seq", "heads", "dim")
PACKED = ("total", "heads", "dim")
PAGED = ("pages", "page_size", "heads", "dim")


def check_companion(name: str, tensor: Tensor, q: Tensor, dtypes: Collection[torch.dtype]) -> None:
    """Checks that it is a tensor on q's device, of one of `dtypes`."""
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, dtypes)
    check_device(name, tensor, q.device)


def check_heads(
    name: str,
    tensor: Tensor,
    q: Tensor,
    axes: tuple[str, ...] = DENSE,
    takes_float8: bool = False,
    widest: int = MAX_HEAD_DIM,
) -> None:
    """Checks one of q, k and v by itself."""
    check_companion(name, tensor, q, DTYPES + FLOAT8 if takes_float8 else DTYPES)
    check_rank(name, tensor, axes)
    if tensor.dtype != q.dtype and tensor.dtype not in FLOAT8:
        raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}: convert them to one dtype")
    if not 1 <= tensor.shape[-1] <= widest:
        raise ValueError(f"{name}'s head dimension must be from 1 to {widest}, not {tensor.shape[-1]}")
    if tensor.shape[-3] > MAX_LENGTH:
        raise ValueError(f"{name} has more than {MAX_LENGTH} tokens in a row: split it")


def check_keys(
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    q: Tensor,
    axes: tuple[str, ...] = DENSE,
    takes_float8: bool = False,
) -> None:
    """Checks k and v, which the caller knows by `names`, against each other and against q."""
    check_heads(names[0], k, q, axes, takes_float8)
    check_heads(names[1], v, q, axes, takes_float8, MAX_VALUE_DIM)
    if v.dtype != k.dtype:
        raise TypeError(f"{names[1]} is {v.dtype} but {names[0]} is {k.dtype}: convert them to one dtype")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"{names[0]} must have q's head dimension {q.shape[-1]}, not {k.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{names[1]} must have {names[0]}'s shape {tuple(k.shape)} up to dim, not {tuple(v.shape)}"
        )
    heads, kv_heads = q.shape[-2], k.shape[-2]
    left_over = heads % kv_heads if kv_heads > 0 else heads
    if left_over != 0:
        raise ValueError(
            f"q's {heads} heads must be a multiple of {names[0]}'s {kv_heads}, in ({', '.join(axes)})"
        )


def check_cache(k: Tensor, v: Tensor, q: Tensor, lengths: Lengths) -> None:
    """Checks k and v where they may be packed, paged or in 8 bits, and that they hold q's sequences."""
    check_keys(("k", "v"), k, v, q, DENSE if lengths.block_table is None else PAGED, takes_float8=True)
    check_key_slots(q, k, lengths)


def check_batch(name: str, size: int, batch: int) -> None:
    if size != batch:
        raise ValueError(f"{name} must have q's batch size {batch}, not {size}")


def check_rank(name: str, tensor: Tensor, axes: Sequence[str]) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be ({', '.join(axes)}), not {tuple(tensor.shape)}")


def check_optional(
    option: OptionalTensor, tensor: Tensor, q: Tensor, sizes: Mapping[Dimension, int]
) -> Tensor:
    """Checks a tensor against its descriptor, and returns it as the kernels take it.

    An axis that is not in `sizes` may have any size.
    """
    name = option.argument
    check_companion(name, tensor, q, option.dtypes)
    if option.converted_to is not None:
        tensor = tensor.to(option.converted_to)

    axes = [axis.value for axis in option.axes]
    if option.broadcasts:
        tensor = check_broadcast(name, tensor, tuple([sizes[axis] for axis in option.axes]), ", ".join(axes))
        # Kernels broadcast by clamping an index, so they need an element.
        return tensor.new_zeros([1] * len(axes)) if tensor.numel() == 0 else tensor

    check_rank(name, tensor, axes)
    for axis, size in zip(option.axes, tensor.shape, strict=True):
        _check_size(name, axis, size, sizes)
    return tensor


def _check_size(name: str, axis: Dimension, size: int, sizes: Mapping[Dimension, int]) -> None:
    if axis == Dimension.BOUNDARIES:
        if size == 0:
            raise ValueError(f"{name} is empty: it needs an entry more than there are sequences, the first 0")
        axis = Dimension.BATCH
        size = size - 1
    if axis not in sizes:
        return
    if axis == Dimension.BATCH:
        check_batch(name, size, sizes[axis])
    elif size != sizes[axis]:
        raise ValueError(f"{name} must be of size {axis.value} = {sizes[axis]}, not {size}")


def count_sequences(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Returns the batch size. q need not be valid yet."""
    if cu_seqlens_q is not None:
        return check_optional(CU_SEQLENS_Q, cu_seqlens_q, q, {}).shape[0] - 1
    return q.shape[0] if q.dim() else 0


def check_capacity(block_table: Tensor, k: Tensor) -> None:
    if block_table.shape[1] * k.shape[1] > MAX_LENGTH:
        raise ValueError(
            f"block_table has room for more than {MAX_LENGTH} tokens in a row: drop unused columns"
        )


def check_key_slots(q: Tensor, k: Tensor, lengths: Lengths) -> None:
    """Checks that each sequence has a slot of k or a row of `block_table`, unless the keys are packed."""
    table = lengths.block_table
    if table is not None:
        check_capacity(table, k)
        check_batch("block_table", table.shape[0], batch_size(q, lengths))
    elif lengths.cu_seqlens_k is None:
        check_batch("k", k.shape[0], batch_size(q, lengths))


def check_in_range(option: Number, value: Any) -> int | float:
    """Checks a number against its descriptor, and returns it as a Python number."""
    if option.is_real:
        return check_real(option.argument, value, option.least, option.greatest)
    return check_count(option.argument, value, option.least, option.greatest)


def check_count(name: str, value: int, least: float = 0, greatest: float = MAX_LENGTH) -> int:
    """Returns an integer argument, which may be given as a tensor of one element."""
    if isinstance(value, Tensor):
        value = torch.sym_int(read_scalar(name, value))
    value = check_integer(name, int(value) if isinstance(value, bool) else value)
    if not least <= value <= greatest:
        raise ValueError(f"{name} must be from {least} to {greatest}, not {value}")
    return value


def check_max_seqlen(name: str, given: Any, is_a_size: bool = False) -> int | None:
    """Returns a bound on a sequence's length, or None if it is missing, or is a tensor under a tracer."""
    is_tracing = torch.compiler.is_compiling() or (torch.jit.is_tracing() and not is_a_size)
    if given is None or (isinstance(given, Tensor) and is_tracing):
        return None
    return check_count(name, given)


def check_real(name: str, value: float, least: float, greatest: float) -> float:
    """Returns a number as a float."""
    value = check_number(name, int(value) if isinstance(value, bool) else value)
    if not least <= value <= greatest:
        raise ValueError(f"{name} must be from {least:g} to {greatest:g}, not {value}")
    return value * 1.0  # `float` would make a tracer fix a symbolic number


def check_window(window_size: Sequence[int | None], causal: bool) -> tuple[int, int]:
    """Returns how many keys a query sees before and after its diagonal."""
    if isinstance(window_size, Tensor):  # flash-attn only indexes it, and its own tests pass a tensor
        window_size = window_size.tolist()
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = map(_window_side, window_size)
    if as_flag("causal", causal):
        right = 0
    return left, right


def _window_side(side: Any) -> Any:
    side = -1 if side is None else as_python("window_size", side)
    if not isinstance(side, int | torch.SymInt) or side < -1:
        raise ValueError(f"window_size must hold integers from 0 up, or -1 for no limit, not {side!r}")
    return UNBOUNDED if side == -1 else min(side, UNBOUNDED)


def check_broadcast(name: str, tensor: Tensor, full: tuple[int, ...], axes: str) -> Tensor:
    """Checks that a tensor broadcasts to the shape `full`, and returns it with as many dimensions."""
    missing = len(full) - tensor.dim()
    shape = (1,) * missing + tuple(tensor.shape)
    if missing < 0 or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to ({axes}) = {full}, but is {tuple(tensor.shape)}")
    return tensor[(None,) * missing] if missing else tensor
