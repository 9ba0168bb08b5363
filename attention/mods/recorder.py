"""Symbolic scalars, and the record of the ATen operations that a mod applies to them.

An operation on captured tensors alone is not recorded: PyTorch runs it as usual.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attention.mods.program import ARITHMETIC, BITWISE, COMPARISONS, MAX_STEPS, REAL, Step, encode, inputs_of
from attention.mods.rewrites import REWRITES
from fused_softmax.checks import FLOATS, check_dtype, check_tensor
from fused_softmax.runtime.spec import dtype_name
from fused_softmax.torch_internals import (
    make_wrapper_subclass,
    mutates_arguments,
    without_subclass_torch_function,
)

Run = Callable[[Callable[[], Any]], Any]

_INDEX_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)  # PyTorch takes the others for masks
_DTYPES = (*FLOATS, torch.bool, torch.uint8, *_INDEX_DTYPES)
_MAX_MULTIPLIED_POWER = 8  # up to it, products are quicker than pow
_SYNONYMS = {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "sgn": "sign"}
_SYNONYMS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_SYNONYMS |= {f"i{name}": _SYNONYMS[name] for name in ("lshift", "rshift", "and", "or", "xor")}
_COPIES = ("to_copy", "clone", "alias", "squeeze")
_FILLS = ("new_zeros", "zeros_like", "new_ones", "ones_like", "new_full", "full_like")


class Symbol(Tensor):
    """A traced value: the scalar result of `step`, or, if it has dimensions, `table[chosen]`."""

    recorder: "Recorder"
    is_captured = False  # it stands for a whole tensor of the mod's closure
    is_number = False  # it stands for a Python float, and so widens nothing
    step: int
    table: Tensor
    chosen: tuple[Any, ...]

    @staticmethod
    def of(recorder: "Recorder", shape: tuple[int, ...], dtype: torch.dtype) -> "Symbol":
        symbol: Any = make_wrapper_subclass(Symbol, shape, dtype=dtype, device=recorder.device)
        symbol.recorder = recorder
        return symbol

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a traced {self.dtype}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_torch_function():
            return symbols_in(args, kwargs)[0].recorder.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return symbols_in(args, kwargs)[0].recorder.dispatch(func, args, kwargs or {})


def symbols_in(args: Any, kwargs: Any) -> list[Symbol]:
    values = (*args, *(kwargs or {}).values())
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, Symbol)]


def _common_dtype(*values: Any) -> torch.dtype:
    """The promoted dtype. As in PyTorch, a Python number does not widen it."""
    values = tuple(0.0 if getattr(value, "is_number", False) else value for value in values)
    dtypes = [value.dtype for value in values if isinstance(value, Tensor)]
    if any(dtype.is_floating_point for dtype in dtypes) or any(isinstance(value, float) for value in values):
        return torch.float64 if torch.float64 in dtypes else torch.float32
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
    return torch.int64 if dtype == torch.bool and any(type(value) is int for value in values) else dtype


class Recorder:
    """Records one "score_mod" or "mask_mod". `run` calls a function that operates on symbols alone."""

    def __init__(self, name: str, device: torch.device, captured: list[Tensor], run: Run) -> None:
        self.name = name
        self.device = device
        self._captured = captured
        self._run = run
        self._is_differentiated = torch.is_grad_enabled()
        self.steps: list[Step] = []
        self.inputs = tuple(self.record(op, dtype) for op, dtype in inputs_of(name).items())

    def program(self, result: Any) -> str:
        """Ends the record, with what the mod returned."""
        dtype, kind = (torch.float32, "a number") if self.name == "score_mod" else (torch.bool, "a boolean")
        with without_subclass_torch_function():
            result = self._symbolic(result)
            is_number = isinstance(result, Tensor | float | int)
            if not is_number or (dtype == torch.bool and _common_dtype(result) != dtype):
                given = result.dtype if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(f"{self.name} must return {kind}, not {given}")
            self._append("cast", dtype, (self.step_of(result, dtype),))
        return encode(self.steps)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A PyTorch function with a symbol among its arguments."""
        if func is Tensor.__getitem__:  # PyTorch would ask a scalar index for its value
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            result = self.index(self._symbolic(args[0]), tuple(map(self._symbolic, key)))
        elif func is torch.where and len(args) == 3:  # PyTorch would make a tensor of each number
            result = self.dispatch(torch.ops.aten.where.self, list(map(self._symbolic, args)), {})
        else:
            args = map(self._symbolic, args)
            kwargs = {key: self._symbolic(x) for key, x in kwargs.items()}
            result = self._run(functools.partial(_without_symbols_own_hook, func, *args, **kwargs))
        is_real = isinstance(result, Symbol) and result.dim() == 0 and result.is_floating_point()
        if is_real and self._is_differentiated and not torch.is_grad_enabled():
            return self.record("detach", result.dtype, result.step)
        return result

    def record(self, op: str, dtype: torch.dtype, *operands: int, value: float = 0) -> Symbol:
        symbol = Symbol.of(self, (), dtype)
        symbol.step = self._append(op, dtype, operands, value)
        return symbol

    def step_of(self, value: Any, dtype: torch.dtype) -> int:
        """Returns the number of a step that gives `value` in `dtype`, which is recorded if need be."""
        value = self._loaded(value)
        if isinstance(value, float | int):
            return self._append("constant", dtype, (), _number_in(dtype, value))
        if not isinstance(value, Symbol) or value.numel() != 1:
            self._refuse(
                f"a value of shape {tuple(getattr(value, 'shape', ()))}", "index it down to one element"
            )
        return value.step if value.dtype == dtype else self._append("cast", dtype, (value.step,))

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an ATen operation, or else those that PyTorch decomposes it into."""
        name = func.overloadpacket.__name__.strip("_")
        op = _SYNONYMS.get(name, name)
        in_place = mutates_arguments(func)
        if in_place and ("out" in kwargs or getattr(args[0], "is_captured", True)):
            self._refuse(f"{name} into a tensor", "assign the result to a variable")
        if op == "embedding":
            return self.index(args[0], args[1:2])
        args = [self._loaded(value) for value in args]
        result = self._apply(op, *args, **kwargs)
        if result is None:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            self._refuse(f"the operation {name}", "write it with those that docs/variants.md lists")
        if in_place:
            args[0].step = self.step_of(result, args[0].dtype)
        return args[0] if in_place else result

    def index(self, source: Symbol, key: tuple[Any, ...]) -> Symbol:
        """Returns `source[key]`. PyTorch applies the slices, and the scalar indices go to a load."""
        if source.dim() == 0:
            self._refuse("indexing of a scalar", "index captured tensors alone")
        table = source.table
        if not all(part is ... or isinstance(part, slice) or _is_index(part) for part in key):
            self._refuse("an index that is no integer or slice", "convert it with .long()")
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
            rest = Symbol.of(self, table.shape[len(indices) :], table.dtype)
            rest.table = table
            rest.chosen = indices
            return rest
        steps = [self.step_of(index, torch.int64) for index in indices]
        return self.record("load", _common_dtype(table), *steps, value=self._capture(table))

    def _symbolic(self, value: Any) -> Any:
        """A captured tensor as a symbol. So too a size that a compiled program learns only when it runs."""
        if isinstance(value, torch.SymInt | torch.SymFloat):
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            symbol = self._symbolic(torch.full((), value, dtype=dtype, device=self.device))  # type: ignore[call-overload]
            symbol.is_number = dtype == torch.float64
            return symbol
        if isinstance(value, Symbol) or not isinstance(value, Tensor):
            return value
        name = f"a tensor that {self.name} captures"
        check_tensor(name, value)
        check_dtype(name, value.dtype, _DTYPES)
        if value.numel() == 0:
            raise IndexError(f"{name} is empty, so no index is within it")
        if value.device != self.device:
            if value.dim():
                raise ValueError(f"{name} is on {value.device}: move it to {self.device}, where q is")
            value = self._on_device(value)
        symbol = self._element(value, ())
        symbol.is_captured = True
        return symbol

    def _on_device(self, scalar: Tensor) -> Tensor:
        """PyTorch hands a CPU factor to its kernel by value. A copy from the host could not be captured."""
        if scalar.is_cpu:
            return torch.ones((), dtype=scalar.dtype, device=self.device) * scalar
        return scalar.to(self.device)

    def _loaded(self, value: Any) -> Any:
        """Turns a symbol of one element into a scalar one. A plain tensor here is a constant of PyTorch's."""
        if not isinstance(value, Tensor) or value.numel() != 1:
            return value
        if not isinstance(value, Symbol):
            return value.item()
        return self._element(value.table, (*value.chosen, *[0] * value.dim())) if value.dim() else value

    def _apply(self, op: str, *args: Any, **options: Any) -> Any:
        """Records one ATen operation. Returns None if it is unknown."""
        if op in ("local_scalar_dense", "is_nonzero", "item"):
            self._refuse(
                "a branch or Python number that depends on its arguments", "use torch.where, & and |"
            )
        if op in _COPIES or op in _FILLS:
            return self._convert(_new_value(op, args), options.get("dtype") or args[0].dtype)
        if op in REWRITES:
            return REWRITES[op](*args, **options)
        dtype = _common_dtype(*args)
        rounding = options.pop("rounding_mode", None)
        if rounding == "floor":
            return REWRITES["floor_divide"](*args)
        if rounding is not None and dtype.is_floating_point:
            return torch.div(*args).trunc()
        if rounding is not None:
            op = "quotient"
        alpha = options.pop("alpha", 1)
        if alpha != 1:
            args = (args[0], args[1] * alpha)
        if op == "pow" and type(args[1]) is int and 0 < args[1] <= _MAX_MULTIPLIED_POWER:
            return math.prod([args[0]] * args[1])

        if op == "where":
            dtype = _common_dtype(*args[1:])
            branches = [self.step_of(branch, dtype) for branch in args[1:]]
            return self.record(op, dtype, self.step_of(args[0], torch.bool), *branches)
        if options or op not in (*REAL, *ARITHMETIC, *BITWISE, *COMPARISONS, "quotient"):
            return None
        if op in BITWISE and dtype.is_floating_point:
            raise TypeError(f"{self.name} applies {op} to a float: put comparisons in parentheses")
        if op in REAL and op != "pow" and not dtype.is_floating_point:
            dtype = torch.float32
        steps = [self.step_of(value, dtype) for value in args]
        return self.record(op, torch.bool if op in COMPARISONS else dtype, *steps)

    def _convert(self, value: Any, dtype: torch.dtype) -> Symbol:
        if dtype in (torch.float16, torch.bfloat16):
            dtype = torch.float32
        check_dtype(f"a conversion in {self.name}", dtype, _DTYPES)
        return self.record("cast", dtype, self.step_of(value, dtype))

    def _append(self, op: str, dtype: torch.dtype, operands: tuple[int, ...], value: float = 0) -> int:
        if len(self.steps) == MAX_STEPS:
            self._refuse(f"over {MAX_STEPS} operations", "compute a table outside it, and index that")
        self.steps.append(Step(op, dtype_name(dtype), operands, value))
        return len(self.steps) - 1

    def _capture(self, tensor: Tensor) -> int:
        """Returns the number of a captured tensor, and adds it to them if it is new."""
        for number, known in enumerate(self._captured):
            if known is tensor:
                return number
        self._captured.append(tensor)
        return len(self._captured) - 1

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise NotImplementedError(f"{self.name} uses {what}, which cannot be compiled: {remedy}")


def _number_in(dtype: torch.dtype, value: float) -> float:
    """Returns a constant as the program stores it. A boolean is 0 or 1."""
    if dtype.is_floating_point:
        return float(value)
    return int(bool(value)) if dtype == torch.bool else int(value)


def _new_value(op: str, args: tuple[Any, ...]) -> Any:
    """Returns what a copy or a fill puts in its new tensor."""
    if op in _COPIES:
        return args[0]
    if op in ("new_full", "full_like"):
        return args[-1]
    return 1 if op in ("new_ones", "ones_like") else 0


def _without_symbols_own_hook(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with without_subclass_torch_function():
        return func(*args, **kwargs)


def _is_index(part: object) -> bool:
    return type(part) is int or (isinstance(part, Tensor) and part.dim() == 0 and part.dtype in _INDEX_DTYPES)
