"""Records a mod: a function of scalars, which may index the tensors that it captures."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention.mods.program import encode, inputs_of
from fused_softmax.formulas.recorder import SIGNED_INTEGERS, Recorder, Run, Symbol, operation_name
from fused_softmax.torch_internals import without_subclass_torch_function


class Table(Symbol):
    """A captured tensor that has dimensions left to index: `table[chosen]`."""

    table: Tensor
    chosen: tuple[Any, ...]


class ModRecorder(Recorder):
    """Records one "score_mod" or "mask_mod", and adds the tensors that it reads to `captured`."""

    manual = "docs/variants.md"

    def __init__(self, name: str, device: torch.device, captured: list[Tensor], run: Run) -> None:
        super().__init__(name, device, run)
        self._captured = captured
        self.inputs = tuple(self.record(op, dtype) for op, dtype in inputs_of(name).items())

    def program(self, result: Any) -> str:
        """Ends the record, with what the mod returned."""
        dtype, kind = (torch.float32, "a number") if self.name == "score_mod" else (torch.bool, "a boolean")
        with without_subclass_torch_function():
            result = self._symbolic(result)
            is_number = isinstance(result, Tensor | float | int)
            if not is_number or (dtype == torch.bool and self.common_dtype(result) != dtype):
                given = result.dtype if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(f"{self.name} must return {kind}, not {given}")
            self._append("cast", dtype, (self.step_of(result, dtype),))
        return encode(self.steps)

    def record(self, op: str, dtype: torch.dtype, *operands: int, like: Sequence[Any] = ()) -> Symbol:
        return self._scalar(self._append(op, dtype, operands), dtype)

    def common_dtype(self, *values: Any) -> torch.dtype:
        """A mod has no 16-bit floats. As in PyTorch, a Python number does not widen the dtype."""
        values = tuple(0.0 if getattr(value, "is_number", False) else value for value in values)
        dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
        if any(dtype.is_floating_point for dtype in dtypes) or any(
            isinstance(value, float) for value in values
        ):
            return torch.float64 if torch.float64 in dtypes else torch.float32
        dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
        return torch.int64 if dtype == torch.bool and any(type(value) is int for value in values) else dtype

    def step_of(self, value: Any, dtype: torch.dtype) -> int:
        value = self._operand(value)
        if not isinstance(value, float | int | Symbol) or isinstance(value, Table):
            shape = tuple(getattr(value, "shape", ()))
            self.refuse(f"a value of shape {shape}", "index it down to one element")
        return super().step_of(value, dtype)

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation_name(func) == "embedding":
            return self._index(args[0], args[1:2])
        return super().dispatch(func, args, kwargs)

    def _call_on_symbols(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__getitem__:  # PyTorch would ask a scalar index for its value
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            return self._index(args[0], tuple(map(self._symbolic, key)))
        return super()._call_on_symbols(func, args, kwargs)

    def _index(self, source: Symbol, key: tuple[Any, ...]) -> Symbol:
        """Returns `source[key]`. PyTorch applies the slices, and the scalar indices go to a load."""
        if not isinstance(source, Table):
            self.refuse("indexing of a scalar", "index captured tensors alone")
        table = source.table
        if not all(part is ... or isinstance(part, slice) or _is_index(part) for part in key):
            self.refuse("an index that is no integer or slice", "convert it with .long()")
        spare = [slice(None)] * (source.dim() - sum(part is not ... for part in key))
        parts = [*source.chosen, *(each for part in key for each in (spare if part is ... else [part]))]
        if len(parts) > table.dim():
            raise IndexError(f"{self.name} has too many indices for a tensor of {tuple(table.shape)}")
        axes = [axis for axis, part in enumerate(parts) if not isinstance(part, slice)]
        if len(axes) < len(parts):
            table = table[tuple(part if isinstance(part, slice) else slice(None) for part in parts)]
            table = table.movedim(axes, list(range(len(axes))))
        indices = tuple(parts[axis] for axis in axes)
        return self._element(table, indices)

    def _element(self, table: Tensor, indices: tuple[Any, ...]) -> Symbol:
        """A load, or with too few indices the rest of the table."""
        if len(indices) < table.dim():
            rest = Table.of(self, table.shape[len(indices) :], table.dtype)
            rest.table = table
            rest.chosen = indices
            return rest
        steps = [self.step_of(index, torch.int64) for index in indices]
        dtype = self.common_dtype(table)
        return self._scalar(self._append("load", dtype, tuple(steps), self._capture(table)), dtype)

    def _scalar(self, step: int, dtype: torch.dtype) -> Symbol:
        symbol = Symbol.of(self, (), dtype)
        symbol.step = step
        return symbol

    def _symbol_for(self, tensor: Tensor) -> Symbol:
        name = f"a tensor that {self.name} captures"
        tensor = self._checked(name, tensor)
        if tensor.numel() == 0:
            raise IndexError(f"{name} is empty, so no index is within it")
        return self._element(tensor, ())

    def _operand(self, value: Any) -> Any:
        """Also turns a table of one element into a scalar."""
        if isinstance(value, Table) and value.numel() == 1:
            return self._element(value.table, (*value.chosen, *[0] * value.dim()))
        return super()._operand(value)

    def _convert(self, value: Any, dtype: torch.dtype, like: Symbol) -> Symbol:
        is_16_bit = dtype in (torch.float16, torch.bfloat16)
        return super()._convert(value, torch.float32 if is_16_bit else dtype, like)

    def _capture(self, tensor: Tensor) -> int:
        """Returns the number of a captured tensor, and adds it to them if it is new."""
        for number, known in enumerate(self._captured):
            if known is tensor:
                return number
        self._captured.append(tensor)
        return len(self._captured) - 1


def _is_index(part: object) -> bool:
    """PyTorch takes a tensor of any other dtype for a mask."""
    return type(part) is int or (
        isinstance(part, Tensor) and part.dim() == 0 and part.dtype in SIGNED_INTEGERS
    )
